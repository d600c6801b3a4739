"""Real models with random weights, and indices to feed them, for the benchmarks and the tests.

Those from torch-geometric, transformers, SchNetPack, NequIP and MACE are unmodified.
"""

from idxc.bench.zoo import forces, graphs, language, tables

FAMILIES = {
    "graphs": graphs.MODELS,
    "forces": forces.MODELS,
    "experts": language.EXPERTS,
    "tables": tables.MODELS,
    "dense": language.DENSE,
}
MODELS = {name: make for family in FAMILIES.values() for name, make in family.items()}
