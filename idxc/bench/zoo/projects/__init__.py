"""Training jobs as real projects run them.

They are deep and wide, with dropout, norms, Adam and clipping, and their minibatches have sizes
that were not seen before. The data is generated, in the shape of the public set that is named.
"""

from idxc.bench.zoo.projects import large_graphs, recommenders, small_graphs

MODELS = small_graphs.MODELS | large_graphs.MODELS | recommenders.MODELS
