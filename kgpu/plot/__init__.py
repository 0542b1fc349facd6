"""Pictures of models and results, with matplotlib. Each but `explore` takes `ax=` and returns the axes."""

from kgpu.plot.boundaries import boundary
from kgpu.plot.explorer import Explorer, explore
from kgpu.plot.projections import projection
from kgpu.plot.sweeps import sweep
from kgpu.plot.tunings import history, relevance

__all__ = ["Explorer", "boundary", "explore", "history", "projection", "relevance", "sweep"]
