"""Real models with random weights, for the benchmark of whole steps and for the tests.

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
