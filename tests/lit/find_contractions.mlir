// RUN: idxc opt %s -p find-contractions | filecheck %s

// The weights meet one factor at a time, so the outer product is not computed.
// CHECK-LABEL: @bilinear(
// CHECK-NOT:     tensor<500x9x9x9xf32>
// CHECK:         %[[HALF:.*]] = idx.bmm {{.*}} : tensor<500x9x9xf32>
// CHECK:         idx.bmm {{.*}}%[[HALF]]{{.*}} : tensor<500x9xf32>
// CHECK-NOT:     idx.sum
func.func @bilinear(%a: tensor<500x9xf32>, %b: tensor<500x9xf32>, %w: tensor<9x9x9xf32>) -> tensor<500x9xf32> {
  %left = idx.broadcast %a axes [2] : tensor<500x9x9xf32>
  %right = idx.broadcast %b axes [1] : tensor<500x9x9xf32>
  %outer = idx.mul %left, %right : tensor<500x9x9xf32>
  %pairs = idx.broadcast %outer axes [3] : tensor<500x9x9x9xf32>
  %weights = idx.broadcast %w axes [0] : tensor<500x9x9x9xf32>
  %terms = idx.mul %pairs, %weights : tensor<500x9x9x9xf32>
  %y = idx.sum %terms axes [1, 2] : tensor<500x9xf32>
  return %y : tensor<500x9xf32>
}

// Each element of %x is read once.
// CHECK-LABEL: @scores(
// CHECK-NOT:     idx.bmm
// CHECK:         idx.sum
func.func @scores(%x: tensor<5000x4x16xf32>, %a: tensor<4x16xf32>) -> tensor<5000x4xf32> {
  %weights = idx.broadcast %a axes [0] : tensor<5000x4x16xf32>
  %terms = idx.mul %x, %weights : tensor<5000x4x16xf32>
  %y = idx.sum %terms axes [2] : tensor<5000x4xf32>
  return %y : tensor<5000x4xf32>
}
