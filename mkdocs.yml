site_name: kgpu
site_description: Kernel methods on JAX
use_directory_urls: false  # So that the built site also opens from the disk.

theme:
  name: readthedocs

nav:
  - index.md
  - Using it:
      - guide.md
      - kernels.md
      - models.md
      - selection.md
      - transformations.md
      - plots.md
      - theory.md
      - saving.md
      - sklearn.md
  - What to expect:
      - solvers.md
      - precision.md
      - devices.md
      - performance.md
  - reference.md
  - Changing it:
      - architecture.md
      - contributing.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            docstring_section_style: list
            members_order: source
            # The members that are for the library's own use stay out.
            filters:
              - "^(fit|predict|predict_index|predict_proba|decision_function|pairwise_decisions|transform|score)$"
              - "^(classes|kernel|support_vectors|dual_coef|intercept|coef|margin|rank|compact|scale|info)$"
              - "^(diag|from_sigma|converged|status|scores|predictions|decisions|best_params|best_score|table)$"
