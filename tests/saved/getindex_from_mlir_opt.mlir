#loc2 = loc("g.mlir":3:8)
#loc3 = loc("g.mlir":3:49)
module {
  func.func @getindex(%arg0: tensor<?x1x32xf32, #idx.dims<"d0">> loc("g.mlir":3:8), %arg1: tensor<?xi64, #idx.dims<"d1">> loc("g.mlir":3:49)) -> tensor<?x1x32xf32, #idx.dims<"d1">> {
    %0 = "idx.gather"(%arg0, %arg1) <{axis = 0 : i64, wrap}> : (tensor<?x1x32xf32, #idx.dims<"d0">>, tensor<?xi64, #idx.dims<"d1">>) -> tensor<?x1x32xf32, #idx.dims<"d1">> loc(#loc4)
    return %0 : tensor<?x1x32xf32, #idx.dims<"d1">> loc(#loc5)
  } loc(#loc1)
} loc(#loc)
#loc = loc("g.mlir":1:1)
#loc1 = loc("g.mlir":2:3)
#loc4 = loc("g.mlir":4:13)
#loc5 = loc("g.mlir":5:5)

