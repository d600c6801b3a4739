// RUN: idxc opt %s -p transpose-narrow | filecheck %s
// RUN: idxc opt %s -p transpose-narrow --target triton | filecheck %s --check-prefix GPU

// GPU-NOT: idx.permute

// CHECK-LABEL: @strains(
// CHECK:         idx.gather %u{{.*}} : tensor<4x1000x3xf64>
// CHECK:         idx.bmm {{.*}} "aie,aje->ije" unrolled : tensor<3x3x1000xf64>
// CHECK:         idx.mul {{.*}} : tensor<3x3x1000xf64>
// CHECK:         idx.permute {{.*}} : tensor<1000x3x3xf64>
func.func @strains(%u: tensor<300x3xf64>, %tets: tensor<1000x4xi64>, %slopes: tensor<1000x4x3xf64>)
    -> tensor<1000x3x3xf64> {
  %corners = idx.gather %u[%tets] axis 0 : tensor<1000x4x3xf64>
  %strain = idx.bmm %corners, %slopes "eai,eaj->eij" : tensor<1000x3x3xf64>
  %squares = idx.mul %strain, %strain : tensor<1000x3x3xf64>
  return %squares : tensor<1000x3x3xf64>
}

// Too few entries, and rows that fill a vector.
// CHECK-LABEL: @kept(
// CHECK-NOT:     idx.permute
func.func @kept(%a: tensor<20x3x3xf32>, %b: tensor<1000x8x8xf32>) -> (tensor<20x3x3xf32>, tensor<1000x8x8xf32>) {
  %x = idx.bmm %a, %a "bmk,bkn->bmn" : tensor<20x3x3xf32>
  %y = idx.bmm %b, %b "bmk,bkn->bmn" : tensor<1000x8x8xf32>
  return %x, %y : tensor<20x3x3xf32>, tensor<1000x8x8xf32>
}
