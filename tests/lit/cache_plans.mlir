// RUN: idxc opt %s -p cache-plans | filecheck %s
// RUN: idxc opt %examples/gcn.mlir -p differentiate,simplify,scatter-to-segments,cache-plans | filecheck %s --check-prefix=GCN

// Forward and backward make one plan for each of the graph's two indices.
// GCN-LABEL: @gcn_vjp
// GCN: idx.plan %dst cached
// GCN-NOT: idx.plan %dst
// GCN: idx.plan %src cached
// GCN-NOT: idx.plan %

// A reshape or a widening is the same index. A negative one must still fail, as "strict".
// CHECK-LABEL: @shared
// CHECK-NEXT: %a = idx.plan %i cached origin "strict" : !idx.plan<6, 4>
// CHECK-NEXT: func.return %a, %a, %a
func.func @shared(%i: tensor<6xi32>) -> (!idx.plan<6, 4>, !idx.plan<6, 4>, !idx.plan<6, 4>) {
  %a = idx.plan %i wrap origin "lenient" : !idx.plan<6, 4>
  %square = idx.reshape %i : tensor<2x3xi32>
  %b = idx.plan %square origin "strict" : !idx.plan<6, 4>
  %wide = idx.cast %i : tensor<6xi64>
  %c = idx.plan %wide wrap : !idx.plan<6, 4>
  func.return %a, %b, %c : !idx.plan<6, 4>, !idx.plan<6, 4>, !idx.plan<6, 4>
}

// CHECK-LABEL: @computed_alike
// CHECK-NEXT: %k = idx.add %i, %i
// CHECK-NEXT: %a = idx.plan %k cached
// CHECK-NEXT: func.return %a, %a
func.func @computed_alike(%i: tensor<6xi32>) -> (!idx.plan<6, 4>, !idx.plan<6, 4>) {
  %k = idx.add %i, %i : tensor<6xi32>
  %a = idx.plan %k : !idx.plan<6, 4>
  %l = idx.add %i, %i : tensor<6xi32>
  %b = idx.plan %l : !idx.plan<6, 4>
  func.return %a, %b : !idx.plan<6, 4>, !idx.plan<6, 4>
}

// Another segment count, a narrowing and another order each make another plan.
// CHECK-LABEL: @distinct
// CHECK: func.return %a, %b, %c, %d
func.func @distinct(%i: tensor<2x3xi32>) -> (!idx.plan<6, 4>, !idx.plan<6, 5>, !idx.plan<6, 4>, !idx.plan<6, 4>) {
  %a = idx.plan %i : !idx.plan<6, 4>
  %b = idx.plan %i : !idx.plan<6, 5>
  %narrow = idx.cast %i : tensor<2x3xi8>
  %c = idx.plan %narrow : !idx.plan<6, 4>
  %turned = idx.permute %i order [1, 0] : tensor<3x2xi32>
  %d = idx.plan %turned : !idx.plan<6, 4>
  func.return %a, %b, %c, %d : !idx.plan<6, 4>, !idx.plan<6, 5>, !idx.plan<6, 4>, !idx.plan<6, 4>
}
