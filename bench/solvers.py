"""The solvers, by the names that the benchmarks' options take."""

import kgpu

SOLVERS = {
    "default": kgpu.Auto(),
    "ADMM": kgpu.ADMM(),
    "SMO": kgpu.SMO(),
    "ProjectedGradient": kgpu.ProjectedGradient(),
    "Pallas": kgpu.SMO(pallas=True),
}
