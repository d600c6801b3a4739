// RUN: idxc opt %s -p scatter-to-segments --target triton --arch sm_90 | filecheck %s

// Integers add up alike in any order.
// CHECK-LABEL: @ordered
// CHECK-NEXT: idx.plan %i
// CHECK-NEXT: idx.segment_reduce add
// CHECK-NEXT: idx.scatter_add %n[%j]
func.func @ordered(%x: tensor<5xf32>, %n: tensor<5xi64>, %i: tensor<7xi64>, %j: tensor<7xi64>, %v: tensor<7xf32>) -> (tensor<5xf32>, tensor<5xi64>) {
  %y = idx.scatter_add %x[%i], %v axis 0 ordered : tensor<5xf32>
  %m = idx.scatter_add %n[%j], %i axis 0 ordered : tensor<5xi64>
  func.return %y, %m : tensor<5xf32>, tensor<5xi64>
}

// CHECK-LABEL: @from_offsets
// CHECK: idx.segment_reduce add
func.func @from_offsets(%x: tensor<5xf32>, %offsets: tensor<6xi64>, %v: tensor<7xf32>) -> tensor<5xf32> {
  %i = idx.segment_ids %offsets : tensor<7xi64>
  %y = idx.scatter_add %x[%i], %v axis 0 : tensor<5xf32>
  func.return %y : tensor<5xf32>
}

// The maximum needs a plan of %i, but nothing needs one of %j.
// CHECK-LABEL: @planned_anyway
// CHECK: idx.segment_reduce add
// CHECK-NEXT: idx.scatter_add {{.*}}[%j]
// CHECK: idx.segment_reduce max
func.func @planned_anyway(%x: tensor<5xf32>, %i: tensor<7xi64>, %j: tensor<7xi64>, %v: tensor<7xf32>) -> tensor<5xf32> {
  %a = idx.scatter_add %x[%i], %v axis 0 : tensor<5xf32>
  %b = idx.scatter_add %a[%j], %v axis 0 : tensor<5xf32>
  %c = idx.scatter_max %b[%i], %v axis 0 : tensor<5xf32>
  func.return %c : tensor<5xf32>
}

// CHECK-LABEL: @beyond_the_cache
// CHECK: idx.segment_reduce add
func.func @beyond_the_cache(%x: tensor<1000000x64xf32>, %edges: tensor<2x4000000xi64>, %v: tensor<4000000x64xf32>) -> tensor<1000000x64xf32> {
  %row = idx.slice %edges axis 0 start 1 : tensor<1x4000000xi64>
  %i = idx.reshape %row : tensor<4000000xi64>
  %y = idx.scatter_add %x[%i], %v axis 0 : tensor<1000000x64xf32>
  func.return %y : tensor<1000000x64xf32>
}

// An index that is computed, or whose length changes, or that is short, is not worth a sort.
// CHECK-LABEL: @not_recurring
// CHECK-NOT: idx.plan
// CHECK: func.return
func.func @not_recurring(%x: tensor<1000000x64xf32>, %i: tensor<4000000xi64>, %v: tensor<4000000x64xf32>, %j: tensor<?xi64>, %w: tensor<?x64xf32>, %k: tensor<512xi64>, %u: tensor<512x64xf32>) -> tensor<1000000x64xf32> {
  %twice = idx.add %i, %i : tensor<4000000xi64>
  %a = idx.scatter_add %x[%twice], %v axis 0 : tensor<1000000x64xf32>
  %b = idx.scatter_add %a[%j], %w axis 0 : tensor<1000000x64xf32>
  %c = idx.scatter_add %b[%k], %u axis 0 : tensor<1000000x64xf32>
  func.return %c : tensor<1000000x64xf32>
}
