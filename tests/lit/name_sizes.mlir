// RUN: idxc opt %s | filecheck %s
// Reading a module runs name-sizes, so no -p is needed.

// Sizes that an op needs equal share a name. The others stay apart.
// CHECK-LABEL: @shared
// CHECK-SAME: %x: tensor<?x8xf32, #idx.dims<"d0">>, %i: tensor<?xi32, #idx.dims<"d1">>, %u: tensor<?x8xf32, #idx.dims<"d1">>
// CHECK-SAME: -> tensor<?x8xf32, #idx.dims<"d0">>
func.func @shared(%x: tensor<?x8xf32>, %i: tensor<?xi32>, %u: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %y = idx.scatter_add %x[%i], %u axis 0 : tensor<?x8xf32>
  func.return %y : tensor<?x8xf32>
}

// A written name or number wins, and new names keep clear of written ones.
// CHECK-LABEL: @written
// CHECK-SAME: %x: tensor<?x3xf32, #idx.dims<"d0">>, %y: tensor<?x3xf32, #idx.dims<"d0">>, %z: tensor<?xf32, #idx.dims<"d1">>
func.func @written(%x: tensor<?x?xf32>, %y: tensor<?x3xf32, #idx.dims<"d0">>, %z: tensor<?xf32>) {
  %s = idx.add %x, %y : tensor<?x?xf32>
  func.return
}

// CHECK-LABEL: @arithmetic
// CHECK-NEXT: idx.concat %x, %y, %x axis 0 : tensor<?x6xf32, #idx.dims<"2*d0+d1">>
// CHECK-NEXT: idx.reshape %c : tensor<?x2xf32, #idx.dims<"6*d0+3*d1">>
// CHECK-NEXT: idx.reshape %t : tensor<?xf32, #idx.dims<"d2*d3">>
func.func @arithmetic(%x: tensor<?x6xf32>, %y: tensor<?x6xf32>, %t: tensor<?x?xf32>) {
  %c = idx.concat %x, %y, %x axis 0 : tensor<?x6xf32>
  %r = idx.reshape %c : tensor<?x2xf32>
  %flat = idx.reshape %t : tensor<?xf32>
  func.return
}

// A later use settles what an op leaves open, and then the op settles the rest.
// CHECK-LABEL: @later
// CHECK-NEXT: idx.reshape %x : tensor<?x?xf32, #idx.dims<"N", "4*M">>
// CHECK-NEXT: idx.broadcast %w axes [1] : tensor<?x?xf32, #idx.dims<"N", "4*M">>
func.func @later(%x: tensor<?x?x4xf32, #idx.dims<"N", "M">>, %w: tensor<?xf32, #idx.dims<"N">>) {
  %r = idx.reshape %x : tensor<?x?xf32>
  %b = idx.broadcast %w axes [1] : tensor<?x?xf32>
  %y = idx.mul %r, %b : tensor<?x?xf32>
  func.return
}

// An argument's size can depend on another's.
// CHECK-LABEL: @dependent
// CHECK-SAME: %flat: tensor<?xf32, #idx.dims<"4*d0">>, %rows: tensor<?x4xf32, #idx.dims<"d0">>
func.func @dependent(%flat: tensor<?xf32>, %rows: tensor<?x4xf32>) {
  %r = idx.reshape %flat : tensor<?x4xf32>
  %y = idx.add %r, %rows : tensor<?x4xf32>
  func.return
}

// A division that may not come out even is tested when the function is called.
// CHECK-LABEL: @divides
// CHECK-NEXT: idx.require "4*((d0)//(4))-d0" else "idx.reshape: d0 elements do not fill
// CHECK-NEXT: idx.slice %x axis 0 start 0
// CHECK-NEXT: idx.reshape %0 : tensor<?x4xf32, #idx.dims<"((d0)//(4))">>
func.func @divides(%x: tensor<?xf32>) -> tensor<?x4xf32> {
  %r = idx.reshape %x : tensor<?x4xf32>
  func.return %r : tensor<?x4xf32>
}

// The declared result type counts too, and a use may leave out its value's names.
// CHECK-LABEL: @declared
// CHECK-NEXT: idx.constant 0.0 : tensor<?xf32, #idx.dims<"N+1">>
func.func @declared(%n: !idx.size<"N">) -> tensor<?xf32, #idx.dims<"1 + N">> {
  %z = idx.constant 0.0 : tensor<?xf32>
  func.return %z : tensor<?xf32>
}

// In a kernel, a tensor is as long as the axis or the bound that addresses it.
// CHECK-LABEL: @kernel
// CHECK-SAME: %x: tensor<?xf32, #idx.dims<"N">>, %i: tensor<?xi64, #idx.dims<"E">>
// CHECK-NEXT: -> tensor<?xf32, #idx.dims<"E">> {
func.func @kernel(%n: !idx.size<"N">, %m: !idx.size<"E">, %x: tensor<?xf32>, %i: tensor<?xi64>) {
  %y = idx.fused (%e: outer "E") -> tensor<?xf32> {
    %raw = idx.load %i[%e] : i64
    %row = idx.check_index %raw below "N" : i64
    %v = idx.load %x[%row] : f32
    idx.store %v to 0[%e]
  }
  func.return
}
