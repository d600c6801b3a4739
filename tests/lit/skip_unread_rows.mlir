// RUN: idxc opt %s -p skip-unread-rows | filecheck %s

// CHECK-LABEL: @seeds(
// CHECK:         %[[ROWS:.*]] = idx.slice %x
// CHECK:         idx.bmm %[[ROWS]], %w {{.*}} : tensor<10x8xf32>
// CHECK:         idx.tanh {{.*}} : tensor<10x8xf32>
func.func @seeds(%x: tensor<100x4xf32>, %w: tensor<4x8xf32>) -> tensor<10x8xf32> {
  %y = idx.bmm %x, %w "mk,kn->mn" : tensor<100x8xf32>
  %z = idx.tanh %y : tensor<100x8xf32>
  %first = idx.slice %z axis 0 start 0 : tensor<10x8xf32>
  return %first : tensor<10x8xf32>
}

// CHECK-LABEL: @picked(
// CHECK:         %[[ROWS:.*]] = idx.gather %x[%i] axis 0
// CHECK:         idx.bmm %[[ROWS]], %w {{.*}} : tensor<10x8xf32>
func.func @picked(%x: tensor<100x4xf32>, %w: tensor<4x8xf32>, %i: tensor<10xi64>) -> tensor<10x8xf32> {
  %y = idx.bmm %x, %w "mk,kn->mn" : tensor<100x8xf32>
  %rows = idx.gather %y[%i] axis 0 : tensor<10x8xf32>
  return %rows : tensor<10x8xf32>
}

// Nearly every row, and a product that is also read whole.
// CHECK-LABEL: @kept(
// CHECK:         idx.bmm %x, %w {{.*}} : tensor<100x8xf32>
// CHECK:         idx.bmm %x, %v {{.*}} : tensor<100x8xf32>
// CHECK-NOT:     idx.bmm
func.func @kept(%x: tensor<100x4xf32>, %w: tensor<4x8xf32>, %v: tensor<4x8xf32>)
    -> (tensor<90x8xf32>, tensor<10x8xf32>, tensor<100x8xf32>) {
  %y = idx.bmm %x, %w "mk,kn->mn" : tensor<100x8xf32>
  %most = idx.slice %y axis 0 start 0 : tensor<90x8xf32>
  %z = idx.bmm %x, %v "mk,kn->mn" : tensor<100x8xf32>
  %few = idx.slice %z axis 0 start 0 : tensor<10x8xf32>
  return %most, %few, %z : tensor<90x8xf32>, tensor<10x8xf32>, tensor<100x8xf32>
}
