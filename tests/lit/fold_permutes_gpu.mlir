// RUN: idxc opt %s -p fold-permutes --target triton | filecheck %s

// Written with its heads before its positions, the result would be no matrix for a BLAS.
// CHECK-LABEL: @projection
// CHECK: idx.bmm %x, %w "bsk,nk->bsn"
// CHECK: idx.permute
func.func @projection(%x: tensor<2x256x512xf32>, %w: tensor<512x512xf32>) -> tensor<2x8x256x64xf32> {
  %q = idx.bmm %x, %w "bsk,nk->bsn" : tensor<2x256x512xf32>
  %h = idx.reshape %q : tensor<2x256x8x64xf32>
  %p = idx.permute %h order [0, 2, 1, 3] : tensor<2x8x256x64xf32>
  func.return %p : tensor<2x8x256x64xf32>
}

// CHECK-LABEL: @few_rows
// CHECK-NOT: idx.bmm
// CHECK: idx.sum {{.*}} axes [1] : tensor<64x32xf32>
func.func @few_rows(%x: tensor<300x64xf32>, %g: tensor<300x32xf32>) -> tensor<64x32xf32> {
  %w = idx.bmm %x, %g "mk,mn->kn" : tensor<64x32xf32>
  func.return %w : tensor<64x32xf32>
}
