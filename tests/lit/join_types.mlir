// RUN: idxc opt %s -p join-types | filecheck %s
// RUN: idxc opt %s -p join-types,simplify,index-gemm | filecheck %s --check-prefix INDEXED

// CHECK-LABEL: @windows(
// CHECK:         %[[KINDS:.*]] = idx.segment_ids
// CHECK:         %[[MATRICES:.*]] = idx.gather %w[%[[KINDS]]] axis 0
// CHECK:         idx.bmm %x, %[[MATRICES]] "mk,mkn->mn"
// CHECK-NOT:     idx.bmm
// INDEXED-LABEL: @windows(
// INDEXED-NOT:     idx.gather
// INDEXED:         idx.bmm %x, %w
func.func @windows(%x: tensor<40x4xf32>, %w: tensor<4x4x8xf32>) -> tensor<40x8xf32> {
  %x0 = idx.slice %x axis 0 start 0 : tensor<10x4xf32>
  %s0 = idx.slice %w axis 0 start 0 : tensor<1x4x8xf32>
  %w0 = idx.reshape %s0 : tensor<4x8xf32>
  %y0 = idx.bmm %x0, %w0 "mk,kn->mn" : tensor<10x8xf32>
  %x1 = idx.slice %x axis 0 start 10 : tensor<10x4xf32>
  %s1 = idx.slice %w axis 0 start 1 : tensor<1x4x8xf32>
  %w1 = idx.reshape %s1 : tensor<4x8xf32>
  %y1 = idx.bmm %x1, %w1 "mk,kn->mn" : tensor<10x8xf32>
  %x2 = idx.slice %x axis 0 start 20 : tensor<10x4xf32>
  %s2 = idx.slice %w axis 0 start 2 : tensor<1x4x8xf32>
  %w2 = idx.reshape %s2 : tensor<4x8xf32>
  %y2 = idx.bmm %x2, %w2 "mk,kn->mn" : tensor<10x8xf32>
  %x3 = idx.slice %x axis 0 start 30 : tensor<10x4xf32>
  %s3 = idx.slice %w axis 0 start 3 : tensor<1x4x8xf32>
  %w3 = idx.reshape %s3 : tensor<4x8xf32>
  %y3 = idx.bmm %x3, %w3 "mk,kn->mn" : tensor<10x8xf32>
  %y = idx.concat %y0, %y1, %y2, %y3 axis 0 : tensor<40x8xf32>
  return %y : tensor<40x8xf32>
}

// Two types are quicker as two products.
// CHECK-LABEL: @few(
// CHECK-COUNT-2: idx.bmm
// INDEXED-LABEL: @few(
func.func @few(%x: tensor<20x4xf32>, %w: tensor<2x4x8xf32>) -> tensor<20x8xf32> {
  %x0 = idx.slice %x axis 0 start 0 : tensor<10x4xf32>
  %s0 = idx.slice %w axis 0 start 0 : tensor<1x4x8xf32>
  %w0 = idx.reshape %s0 : tensor<4x8xf32>
  %y0 = idx.bmm %x0, %w0 "mk,kn->mn" : tensor<10x8xf32>
  %x1 = idx.slice %x axis 0 start 10 : tensor<10x4xf32>
  %s1 = idx.slice %w axis 0 start 1 : tensor<1x4x8xf32>
  %w1 = idx.reshape %s1 : tensor<4x8xf32>
  %y1 = idx.bmm %x1, %w1 "mk,kn->mn" : tensor<10x8xf32>
  %y = idx.concat %y0, %y1 axis 0 : tensor<20x8xf32>
  return %y : tensor<20x8xf32>
}

// CHECK-LABEL: @one_input(
// CHECK:         %[[SUM:.*]] = idx.add %a, %b
// CHECK:         idx.bmm %x, %[[SUM]]
// CHECK-NOT:     idx.bmm
func.func @one_input(%x: tensor<100x4xf32>, %a: tensor<4x8xf32>, %b: tensor<4x8xf32>) -> tensor<100x8xf32> {
  %y = idx.bmm %x, %a "mk,kn->mn" : tensor<100x8xf32>
  %z = idx.bmm %x, %b "mk,kn->mn" : tensor<100x8xf32>
  %sum = idx.add %y, %z : tensor<100x8xf32>
  return %sum : tensor<100x8xf32>
}

// A sum of weights would be rounded too coarsely.
// CHECK-LABEL: @half(
// CHECK-COUNT-2: idx.bmm %x
func.func @half(%x: tensor<100x4xbf16>, %a: tensor<4x8xbf16>, %b: tensor<4x8xbf16>) -> tensor<100x8xbf16> {
  %y = idx.bmm %x, %a "mk,kn->mn" : tensor<100x8xbf16>
  %z = idx.bmm %x, %b "mk,kn->mn" : tensor<100x8xbf16>
  %sum = idx.add %y, %z : tensor<100x8xbf16>
  return %sum : tensor<100x8xbf16>
}
