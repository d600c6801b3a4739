// Written by `idxc import`, with an .npz of the arguments' values.
builtin.module {
  func.func @main(%kind: tensor<?xi64, #idx.dims<"N0">>, %src: tensor<?xi64, #idx.dims<"N1">>, %dst: tensor<?xi64, #idx.dims<"N1">>, %0: tensor<6x4xf32>, %1: tensor<3x4xf32>, %2: tensor<3xf32>) -> tensor<?x3xf32, #idx.dims<"N0">> attributes {idx.weights = [3 : i64, 4 : i64, 5 : i64]} {
    %3 = idx.gather %0[%kind] axis 0 origin "aten.embedding at m.py:7" : tensor<?x4xf32, #idx.dims<"N0">>
    %4 = idx.gather %3[%src] axis 0 wrap origin "aten.index at m.py:8" : tensor<?x4xf32, #idx.dims<"N1">>
    %5 = idx.permute %1 order [1, 0] : tensor<4x3xf32>
    %6 = idx.bmm %4, %5 "mk,kn->mn" : tensor<?x3xf32, #idx.dims<"N1">>
    %7 = idx.broadcast %2 axes [0] : tensor<?x3xf32, #idx.dims<"N1">>
    %8 = idx.add %7, %6 : tensor<?x3xf32, #idx.dims<"N1">>
    %9 = idx.tanh %8 : tensor<?x3xf32, #idx.dims<"N1">>
    %10 = idx.constant 0.0 : tensor<?x3xf32, #idx.dims<"N0">>
    %11 = idx.scatter_add %10[%dst], %9 axis 0 origin "aten.index_add at m.py:8" : tensor<?x3xf32, #idx.dims<"N0">>
    func.return %11 : tensor<?x3xf32, #idx.dims<"N0">>
  }
}
