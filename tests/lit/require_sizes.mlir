// RUN: idxc opt %s -p require-sizes,require-sizes | filecheck %s

// Each doubtful size is tested once, before its first use.
// CHECK-LABEL: @doubtful
// CHECK-NEXT: idx.require "N-5" else "idx.constant: the size N-5 is negative"
// CHECK-NEXT: %ones = idx.constant
// CHECK-NEXT: %twos = idx.add
// CHECK-NEXT: idx.require "N-1" else "idx.check_index: the size N-1 is negative"
// CHECK-NEXT: %checked = idx.check_index
// CHECK-NEXT: idx.require "-N*N+1152921504606846976" else "idx.iota: the size N*N is above 2^60"
// CHECK-NEXT: %pairs = idx.iota
// CHECK-NEXT: func.return
func.func @doubtful(%i: tensor<?xi64, #idx.dims<"N">>) {
  %ones = idx.constant 1.0 : tensor<?xf32, #idx.dims<"N-5">>
  %twos = idx.add %ones, %ones : tensor<?xf32>
  %checked = idx.check_index %i below "N-1" : tensor<?xi64>
  %pairs = idx.iota axis 0 : tensor<?xi64, #idx.dims<"N*N">>
  func.return
}

// No test is needed for a size that cannot be negative, that an argument has, or that is a value.
// CHECK-LABEL: @certain
// CHECK-NEXT: %longer = idx.constant
// CHECK-NEXT: %same = idx.neg
// CHECK-NEXT: %number = idx.extent
// CHECK-NEXT: func.return
func.func @certain(%n: !idx.size<"N">, %x: tensor<?xf32, #idx.dims<"N-1">>) {
  %longer = idx.constant 1.0 : tensor<?xf32, #idx.dims<"2*N+1">>
  %same = idx.neg %x : tensor<?xf32>
  %number = idx.extent "N-7" : tensor<i64>
  func.return
}
