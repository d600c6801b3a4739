// RUN: idxc opt %s -p fuse | filecheck %s
// RUN: idxc opt %s -p fuse --target triton | filecheck %s --check-prefix GPU

// Only the last select on a mask is left.
// CHECK-LABEL: @masked_twice(
// CHECK-NOT:     idx.select
// CHECK:         idx.log
// CHECK:         idx.select
// CHECK-NOT:     idx.select
func.func @masked_twice(%x: tensor<64xf32>, %mask: tensor<64xi1>) -> tensor<64xf32> {
  %one = idx.constant 1.0 : tensor<64xf32>
  %safe = idx.select %mask, %x, %one : tensor<64xf32>
  %log = idx.log %safe : tensor<64xf32>
  %y = idx.select %mask, %log, %one : tensor<64xf32>
  return %y : tensor<64xf32>
}

// Both arms use the inner one, so its condition is not settled.
// CHECK-LABEL: @in_both_arms(
// CHECK:         idx.select
// CHECK:         idx.log
// CHECK:         idx.select
func.func @in_both_arms(%x: tensor<64xf32>, %mask: tensor<64xi1>) -> tensor<64xf32> {
  %one = idx.constant 1.0 : tensor<64xf32>
  %safe = idx.select %mask, %x, %one : tensor<64xf32>
  %log = idx.log %safe : tensor<64xf32>
  %y = idx.select %mask, %log, %safe : tensor<64xf32>
  return %y : tensor<64xf32>
}

// The CPU writes the index first, so that it can prefetch the rows.
// CHECK-LABEL: @joined_index(
// CHECK:         idx.concat
// CHECK:         idx.fused {{.*}} -> tensor<30x64xf32>
// GPU-LABEL:   @joined_index(
// GPU-NOT:       idx.concat
func.func @joined_index(%x: tensor<10x64xf32>, %i: tensor<20xi64>) -> tensor<30x64xf32> {
  %loops = idx.iota axis 0 : tensor<10xi64>
  %all = idx.concat %i, %loops axis 0 : tensor<30xi64>
  %y = idx.gather %x[%all] axis 0 : tensor<30x64xf32>
  return %y : tensor<30x64xf32>
}
