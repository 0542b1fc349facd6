"""Models in files: kgpu's own format, and LIBSVM's."""
