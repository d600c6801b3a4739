"""From torch to the idx dialect. A graph meets these packages in order:

`dynamo` receives it, `split` cuts it into stretches, `record` turns each into pure ATen ops,
`partition` chooses regions among those, `importer` and its `rules` write each region as a module,
and `execute` runs the regions and the rest.
"""
