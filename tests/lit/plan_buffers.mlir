// RUN: idxc opt %s -p fuse,group,schedule,plan-buffers | filecheck %s --check-prefixes=CHECK,CPU
// RUN: idxc opt %s -p fuse,group,schedule,plan-buffers --target hip | filecheck %s --check-prefixes=CHECK,GPU

!square = tensor<8x8xf32>

// Only the CPU writes over what it reads.
// CHECK-LABEL: @last_read
// CHECK-NEXT: [[FIRST:%\d+]] = sched.alloc :
// CHECK-NEXT: %y = sched.launch @gemm0[%a, %a] into [[FIRST]]
// CPU-NEXT: [[SECOND:%\d+]] = sched.alloc reusing %y :
// GPU-NEXT: [[SECOND:%\d+]] = sched.alloc :
// CHECK-NEXT: %z = sched.launch @kernel1[%y] into [[SECOND]]
func.func @last_read(%a: !square) -> !square {
  %y = idx.bmm %a, %a "mk,kn->mn" : !square
  %z = idx.exp %y : !square
  func.return %z : !square
}

// Not over an argument, nor a result, nor what it reads in another place.
// CHECK-LABEL: @still_needed
// CHECK-NOT: reusing
// CHECK: func.return
func.func @still_needed(%a: !square, %i: tensor<8xi64>) -> (!square, !square, !square, !square) {
  %x = idx.exp %a : !square
  %y = idx.bmm %a, %a "mk,kn->mn" : !square
  %z = idx.log %y : !square
  %p = idx.bmm %z, %z "mk,kn->mn" : !square
  %q = idx.gather %p[%i] axis 0 : !square
  func.return %x, %y, %z, %q : !square, !square, !square, !square
}

// Only one of two results takes the buffer over.
// CHECK-LABEL: @two_results
// CPU: reusing %y
// CHECK-NOT: reusing
// CHECK: func.return
func.func @two_results(%a: !square) -> (!square, !square) {
  %y = idx.bmm %a, %a "mk,kn->mn" : !square
  %p = idx.exp %y : !square
  %q = idx.log %y : !square
  func.return %p, %q : !square, !square
}

// Pieces are written in their places.
// CHECK-LABEL: @joined
// CHECK-NEXT: [[WHOLE:%\d+]] = sched.alloc : tensor<40x8xf32>
// CHECK-NEXT: [[TOP:%\d+]] = idx.slice [[WHOLE]] axis 0 start 0
// CHECK-NEXT: [[NEXT:%\d+]] = idx.slice [[WHOLE]] axis 0 start 8
// CHECK: sched.launch {{.*}} into [[TOP]],
// CHECK-NEXT: sched.launch {{.*}} into [[NEXT]], {{.*}} joins
// CHECK: %all = sched.filled [[WHOLE]] with
func.func @joined(%a: !square, %b: !square) -> tensor<40x8xf32> {
  %all = idx.concat %a, %b, %a, %b, %a axis 0 : tensor<40x8xf32>
  func.return %all : tensor<40x8xf32>
}
