// RUN: idxc opt %s -p scatter-to-segments,fuse,group,schedule | filecheck %s --check-prefixes=CHECK,CPU
// RUN: idxc opt %s -p scatter-to-segments,fuse,group,schedule --target triton --no-atomics | filecheck %s --check-prefixes=CHECK,TRITON
// RUN: idxc opt %s -p scatter-to-segments,fuse,group,schedule --target hip --no-atomics | filecheck %s --check-prefixes=CHECK,HIP
// RUN: idxc opt %s -p scatter-to-segments,fuse,group,schedule --target hip | filecheck %s --check-prefix=ATOMIC

!rows = tensor<?x64xf32, #idx.dims<"N">>
!ends = tensor<?xi64, #idx.dims<"E">>

// Two layers share one kernel. Only the CPU's plans carry the other index.
// CHECK-LABEL: func.func @layers
// CPU-NEXT: idx.plan %dst origin "idx.scatter_add" carrying %src
// TRITON-NEXT: idx.plan %dst origin "idx.scatter_add" :
// HIP-NEXT: idx.plan %dst origin "idx.scatter_add" :
// CHECK: %y = sched.launch @kernel0[%src, %x] by {{%\d+}} sizes ["N", "E", 64, "N"] origins ["idx.gather"]
// CHECK-NEXT: %z = sched.launch @kernel0[%src, %y]
// CHECK-NOT: idx.fused
// ATOMIC-LABEL: func.func @layers
// ATOMIC: sched.launch @kernel1[%dst, %src, %x] into {{%\w+}} adds
func.func @layers(%x: !rows, %src: !ends, %dst: !ends) -> !rows {
  %zeros = idx.constant 0.0 : !rows
  %a = idx.gather %x[%src] axis 0 : tensor<?x64xf32>
  %y = idx.scatter_add %zeros[%dst], %a axis 0 : !rows
  %b = idx.gather %y[%src] axis 0 : tensor<?x64xf32>
  %z = idx.scatter_add %zeros[%dst], %b axis 0 : !rows
  func.return %z : !rows
}

// A GEMM is only named.
// CHECK-LABEL: func.func @product
// CHECK-NEXT: sched.launch @gemm1[%a, %b] sizes [4, 8, 2]
func.func @product(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>) -> tensor<4x2xf32> {
  %c = idx.bmm %a, %b "mk,kn->mn" : tensor<4x2xf32>
  func.return %c : tensor<4x2xf32>
}

// Independent kernels share a launch.
// CHECK-LABEL: func.func @unequal
// CHECK-NEXT: sched.launch @kernel2[%a] {{.*}} overwrites [0, 0] label "exp" :
// CHECK-NEXT: sched.launch @kernel3[%b] {{.*}} joins label "log" :
func.func @unequal(%a: tensor<4x8xf32>, %b: tensor<5xf64>) -> (tensor<4x8xf32>, tensor<5xf64>) {
  %c = idx.exp %a : tensor<4x8xf32>
  %d = idx.log %b : tensor<5xf64>
  func.return %c, %d : tensor<4x8xf32>, tensor<5xf64>
}

// Every target has the same chunks, partial results and fix-up. The CPU loops over features inside
// them, and a GPU spreads features over threads outside them.
// CHECK-LABEL: sched.kernel @kernel0
// CHECK-SAME: roles ["segment", "entry", "feature"] widths [0, 0, 64]
// CHECK-NEXT: sched.stage main
// CPU: sched.parallel axes []
// CPU-NEXT: sched.segments ([[S:%\w+]]) axes [0] chunk 256 {
// CPU-NEXT: sched.if empty
// TRITON-NEXT: sched.parallel ({{%\w+}}) axes [2] with <rows = [4], widths = [64], least = [0], lanes = 4>
// TRITON-NEXT: sched.segments ([[S:%\w+]]) axes [0] chunk 128 with <least_chunk = 128> {
// HIP-NEXT: sched.parallel ({{%\w+}}) axes [2]
// HIP-NEXT: sched.segments ([[S:%\w+]]) axes [0] chunk 16 merged {
// CHECK: sched.chunks {
// CHECK-NEXT: [[SUM:%\w+]] = sched.accumulator add axes [0, 2]
// CHECK: sched.for ([[E:%\w+]]) axes [1]
// CPU: sched.prefetch %x[{{.*}}] bytes 256
// CHECK: [[SOURCE:%\w+]] = sched.load %src{{\[}}[[E]]]
// CHECK: [[ROW:%\w+]] = sched.check [[SOURCE]] below
// CPU-NEXT: sched.for ({{%\w+}}) axes [2] with <vector = 1>
// CHECK-NEXT: %a = sched.load %x{{\[}}[[ROW]],
// CHECK-NEXT: sched.accumulate [[SUM]], %a
// CHECK: sched.if whole {
// CHECK: [[TOTAL:%\w+]] = sched.read [[SUM]]
// CHECK-NEXT: sched.store [[TOTAL]] to %y{{\[}}[[S]],
// CHECK: } else {
// CHECK-NEXT: sched.save [[SUM]]
// CHECK: sched.stage fix_up
// CHECK: sched.segments ({{%\w+}}) axes [0] chunk {{.*}} long {
// CHECK-NEXT: [[AGAIN:%\w+]] = sched.accumulator add
// CHECK-NEXT: sched.merge [[AGAIN]]
// CHECK: sched.gemm @gemm1 "mk,kn->mn" of f32

// A map has no accumulators and no second stage.
// CHECK-LABEL: sched.kernel @kernel2
// CHECK-NOT: sched.accumulator
// CHECK-NOT: fix_up

// Nor do atomics.
// ATOMIC-LABEL: sched.kernel @kernel1
// ATOMIC-NEXT: sched.stage main
// ATOMIC-NEXT: sched.parallel ({{.*}}) axes [0, 1]
// ATOMIC: sched.store {{.*}} atomic
// ATOMIC-NOT: fix_up
