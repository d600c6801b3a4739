// RUN: idxc opt %s -p simplify | filecheck %s

// CHECK-LABEL: func.func @shares_and_drops
// CHECK-NEXT:    %a = idx.gather %x[%i] axis 0 origin "first"
// CHECK-NEXT:    %p = idx.mul %a, %v
// CHECK-NEXT:    %wrapped = idx.gather %x[%i] axis 0 wrap
// CHECK-NEXT:    return %p, %p, %wrapped
func.func @shares_and_drops(%x: tensor<5xf32>, %i: tensor<9xi64>, %v: tensor<9xf32>) -> (tensor<9xf32>, tensor<9xf32>, tensor<9xf32>) {
  %a = idx.gather %x[%i] axis 0 origin "first" : tensor<9xf32>
  %b = idx.gather %x[%i] axis 0 origin "second" : tensor<9xf32>
  %dead = idx.exp %a : tensor<9xf32>
  %p = idx.mul %a, %v : tensor<9xf32>
  %q = idx.mul %v, %b : tensor<9xf32>
  %wrapped = idx.gather %x[%i] axis 0 wrap : tensor<9xf32>
  func.return %p, %q, %wrapped : tensor<9xf32>, tensor<9xf32>, tensor<9xf32>
}

// CHECK-LABEL: func.func @keeps_what_only_looks_equal
// CHECK-NEXT:    %zero = idx.constant 0.0
// CHECK-NEXT:    %minus = idx.constant -0.0
// CHECK-NEXT:    %h = idx.cast %x : tensor<4xf16>
// CHECK-NEXT:    %b = idx.cast %x : tensor<4xbf16>
// CHECK-NEXT:    %rounded = idx.cast %h : tensor<4xf32>
// CHECK-NEXT:    %nan = idx.mul %x, %zero
// CHECK-NEXT:    return %minus, %b, %rounded, %nan
func.func @keeps_what_only_looks_equal(%x: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xbf16>, tensor<4xf32>, tensor<4xf32>) {
  %zero = idx.constant 0.0 : tensor<4xf32>
  %minus = idx.constant -0.0 : tensor<4xf32>
  %h = idx.cast %x : tensor<4xf16>
  %b = idx.cast %x : tensor<4xbf16>
  %rounded = idx.cast %h : tensor<4xf32>
  %nan = idx.mul %x, %zero : tensor<4xf32>
  func.return %minus, %b, %rounded, %nan : tensor<4xf32>, tensor<4xbf16>, tensor<4xf32>, tensor<4xf32>
}

// CHECK-LABEL: func.func @identities_and_views
// CHECK-NEXT:    return %x
func.func @identities_and_views(%x: tensor<2x6xf32>) -> tensor<2x6xf32> {
  %two = idx.constant 2 : tensor<12xi32>
  %cast = idx.cast %two : tensor<12xf32>
  %one = idx.div %cast, %cast : tensor<12xf32>
  %ones = idx.reshape %one : tensor<2x6xf32>
  %a = idx.mul %ones, %x : tensor<2x6xf32>
  %b = idx.permute %a order [1, 0] : tensor<6x2xf32>
  %c = idx.permute %b order [1, 0] : tensor<2x6xf32>
  %d = idx.reshape %c : tensor<3x1x4xf32>
  %e = idx.reshape %d : tensor<2x6xf32>
  %f = idx.concat %ones, %e, %ones axis 1 : tensor<2x18xf32>
  %g = idx.slice %f axis 1 start 6 : tensor<2x6xf32>
  func.return %g : tensor<2x6xf32>
}

// The outer window must still fit the inner one.
// CHECK-LABEL: func.func @slice_of_slice
// CHECK-NEXT:    idx.require "-M+N-1" else
// CHECK-NEXT:    idx.require "M-5" else
// CHECK-NEXT:    %b = idx.slice %x axis 0 start 3 step 2 : tensor<2xf32>
// CHECK-NEXT:    return %b
func.func @slice_of_slice(%x: tensor<?xf32, #idx.dims<"N">>, %m: !idx.size<"M">) -> tensor<2xf32> {
  %a = idx.slice %x axis 0 start 1 : tensor<?xf32, #idx.dims<"M">>
  %b = idx.slice %a axis 0 start 2 step 2 : tensor<2xf32>
  func.return %b : tensor<2xf32>
}

// CHECK-LABEL: func.func @reads_back_a_write
// CHECK-NEXT:    %other = idx.slice %x axis 0 start 2
// CHECK-NEXT:    return %v, %other
func.func @reads_back_a_write(%x: tensor<4xf32>, %v: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %y = idx.update_slice %x, %v axis 0 start 0 : tensor<4xf32>
  %same = idx.slice %y axis 0 start 0 : tensor<2xf32>
  %other = idx.slice %y axis 0 start 2 : tensor<2xf32>
  func.return %same, %other : tensor<2xf32>, tensor<2xf32>
}

// CHECK-LABEL: func.func @joins_scatters
// CHECK-NEXT:    %[[FIRST:.*]] = idx.scatter_add %a[%i], %u
// CHECK-NEXT:    %y = idx.scatter_add %[[FIRST]][%j], %u
// CHECK-NEXT:    return %y
func.func @joins_scatters(%a: tensor<5xf32>, %i: tensor<9xi64>, %j: tensor<9xi64>, %u: tensor<9xf32>) -> tensor<5xf32> {
  %zeros = idx.constant 0.0 : tensor<5xf32>
  %s = idx.scatter_add %zeros[%i], %u axis 0 : tensor<5xf32>
  %t = idx.scatter_add %zeros[%j], %u axis 0 : tensor<5xf32>
  %both = idx.add %s, %t : tensor<5xf32>
  %y = idx.add %both, %a : tensor<5xf32>
  func.return %y : tensor<5xf32>
}

// CHECK-LABEL: func.func @never_repeats_a_scatter
// CHECK-NEXT:    %zeros = idx.constant
// CHECK-NEXT:    %s = idx.scatter_add %zeros[%i], %u
// CHECK-NEXT:    %y = idx.add %a, %s
// CHECK-NEXT:    return %y, %s
func.func @never_repeats_a_scatter(%a: tensor<5xf32>, %i: tensor<9xi64>, %u: tensor<9xf32>) -> (tensor<5xf32>, tensor<5xf32>) {
  %zeros = idx.constant 0.0 : tensor<5xf32>
  %s = idx.scatter_add %zeros[%i], %u axis 0 : tensor<5xf32>
  %y = idx.add %a, %s : tensor<5xf32>
  %again = idx.scatter_add %zeros[%i], %u axis 0 : tensor<5xf32>
  func.return %y, %again : tensor<5xf32>, tensor<5xf32>
}

// CHECK-LABEL: func.func @works_at_the_smallest_shape
// CHECK-NEXT:    %[[EXP:.*]] = idx.exp %w : tensor<9xf32>
// CHECK-NEXT:    %[[ZEROS:.*]] = idx.constant 0.0 : tensor<5xf32>
// CHECK-NEXT:    %[[SUM:.*]] = idx.scatter_add %[[ZEROS]][%i], %[[EXP]]
// CHECK-NEXT:    %[[ROWS:.*]] = idx.gather %[[SUM]][%i] axis 0 : tensor<9xf32>
// CHECK-NEXT:    %y = idx.broadcast %[[ROWS]] axes [1, 2] : tensor<9x1x8xf32>
// CHECK-NEXT:    return %y
func.func @works_at_the_smallest_shape(%w: tensor<9xf32>, %i: tensor<9xi64>) -> tensor<9x1x8xf32> {
  %column = idx.reshape %w : tensor<9x1xf32>
  %wide = idx.broadcast %column axes [2] : tensor<9x1x8xf32>
  %e = idx.exp %wide : tensor<9x1x8xf32>
  %zeros = idx.constant 0.0 : tensor<5x1x8xf32>
  %s = idx.scatter_add %zeros[%i], %e axis 0 : tensor<5x1x8xf32>
  %y = idx.gather %s[%i] axis 0 : tensor<9x1x8xf32>
  func.return %y : tensor<9x1x8xf32>
}

// CHECK-LABEL: func.func @gather_of_a_constant_keeps_its_check
// CHECK-NEXT:    %[[ONES:.*]] = idx.constant 1.0 : tensor<5xf32>
// CHECK-NEXT:    %[[ROWS:.*]] = idx.gather %[[ONES]][%i]
// CHECK-NEXT:    %y = idx.broadcast %[[ROWS]] axes [1]
func.func @gather_of_a_constant_keeps_its_check(%i: tensor<9xi64>) -> tensor<9x8xf32> {
  %ones = idx.constant 1.0 : tensor<5x8xf32>
  %y = idx.gather %ones[%i] axis 0 : tensor<9x8xf32>
  func.return %y : tensor<9x8xf32>
}

// An index for each element that is really one for each row, as PyG writes it.
// CHECK-LABEL: func.func @row_index
// CHECK-NEXT:    %rows = idx.gather %x[%i] axis 0 : tensor<9x8xf32>
// CHECK-NEXT:    %y = idx.scatter_max %x[%i], %rows axis 0
// CHECK-NEXT:    return %y
func.func @row_index(%x: tensor<5x8xf32>, %i: tensor<9xi32>) -> tensor<5x8xf32> {
  %long = idx.cast %i : tensor<9xi64>
  %wide = idx.broadcast %long axes [1] : tensor<9x8xi64>
  %column = idx.iota axis 1 : tensor<9x8xi64>
  %rows = idx.gather %x[%wide, %column] axis 0 : tensor<9x8xf32>
  %y = idx.scatter_max %x[%wide, %column], %rows axis 0 : tensor<5x8xf32>
  func.return %y : tensor<5x8xf32>
}

// CHECK-LABEL: func.func @iota_that_may_not_fit
// CHECK-NEXT:    %i = idx.iota
// CHECK-NEXT:    %y = idx.gather %x[%i]
func.func @iota_that_may_not_fit(%x: tensor<?xf32, #idx.dims<"N">>) -> tensor<3xf32> {
  %i = idx.iota axis 0 : tensor<3xi64>
  %y = idx.gather %x[%i] axis 0 : tensor<3xf32>
  func.return %y : tensor<3xf32>
}

// Summing repeated entries first would round a half type twice.
// CHECK-LABEL: func.func @repeated_entries
// CHECK-NEXT:    %wide = idx.broadcast %i
// CHECK-NEXT:    %[[SUM:.*]] = idx.sum %u axes [1]
// CHECK-NEXT:    %s = idx.scatter_add %x[%i], %[[SUM]]
// CHECK-NEXT:    %t = idx.scatter_add %h[%wide], %v
func.func @repeated_entries(%i: tensor<9xi64>, %x: tensor<5xf32>, %u: tensor<9x3xf32>, %h: tensor<5xf16>, %v: tensor<9x3xf16>) -> (tensor<5xf32>, tensor<5xf16>) {
  %wide = idx.broadcast %i axes [1] : tensor<9x3xi64>
  %s = idx.scatter_add %x[%wide], %u axis 0 : tensor<5xf32>
  %t = idx.scatter_add %h[%wide], %v axis 0 : tensor<5xf16>
  func.return %s, %t : tensor<5xf32>, tensor<5xf16>
}

// CHECK-LABEL: func.func @reshapes_move_off_the_entries
// CHECK-NEXT:    %[[TABLE:.*]] = idx.reshape %x : tensor<5x2x4xf32>
// CHECK-NEXT:    %y = idx.gather %[[TABLE]][%ids] axis 0 : tensor<3x7x2x4xf32>
// CHECK-NEXT:    return %y
func.func @reshapes_move_off_the_entries(%x: tensor<5x8xf32>, %ids: tensor<3x7xi64>) -> tensor<3x7x2x4xf32> {
  %flat = idx.reshape %ids : tensor<21xi64>
  %rows = idx.gather %x[%flat] axis 0 : tensor<21x8xf32>
  %y = idx.reshape %rows : tensor<3x7x2x4xf32>
  func.return %y : tensor<3x7x2x4xf32>
}

// A float factor stays inside, since it may be infinite.
// CHECK-LABEL: func.func @factors
// CHECK-NEXT:    %[[SUM:.*]] = idx.sum %k axes [1]
// CHECK-NEXT:    %s = idx.mul %n, %[[SUM]]
// CHECK-NEXT:    %ws = idx.broadcast %w
// CHECK-NEXT:    %q = idx.mul %x, %ws
// CHECK-NEXT:    %t = idx.sum %q
func.func @factors(%k: tensor<4x3xi32>, %n: tensor<4xi32>, %x: tensor<4x3xf32>, %w: tensor<4xf32>) -> (tensor<4xi32>, tensor<4xf32>) {
  %ns = idx.broadcast %n axes [1] : tensor<4x3xi32>
  %p = idx.mul %k, %ns : tensor<4x3xi32>
  %s = idx.sum %p axes [1] : tensor<4xi32>
  %ws = idx.broadcast %w axes [1] : tensor<4x3xf32>
  %q = idx.mul %x, %ws : tensor<4x3xf32>
  %t = idx.sum %q axes [1] : tensor<4xf32>
  func.return %s, %t : tensor<4xi32>, tensor<4xf32>
}

// Only a zero that cannot change the sign of another is dropped.
// CHECK-LABEL: func.func @signed_zeros
// CHECK-NEXT:    %zero = idx.constant 0.0
// CHECK-NEXT:    %kept = idx.add %x, %zero
// CHECK-NEXT:    return %kept
func.func @signed_zeros(%x: tensor<4xf32>) -> tensor<4xf32> {
  %zero = idx.constant 0.0 : tensor<4xf32>
  %minus = idx.constant -0.0 : tensor<4xf32>
  %kept = idx.add %x, %zero : tensor<4xf32>
  %a = idx.add %minus, %kept : tensor<4xf32>
  %b = idx.sub %a, %zero : tensor<4xf32>
  func.return %b : tensor<4xf32>
}

// Rows that are masked stay so through a reshape, but a mask of columns is another.
// CHECK-LABEL: func.func @masked_again
// CHECK:         %a = idx.select %rows, %x, %zero
// CHECK-NEXT:    %r = idx.reshape %a
// CHECK-NOT:     %b = idx.select
// CHECK:         %c = idx.select %columns, %a, %zero
// CHECK:         %d = idx.select %rows, %a, %minus
// CHECK-NEXT:    return %r, %c, %d
func.func @masked_again(%x: tensor<4x4xf32>, %m: tensor<4xi1>)
    -> (tensor<4x2x2xf32>, tensor<4x4xf32>, tensor<4x4xf32>) {
  %rows = idx.broadcast %m axes [1] : tensor<4x4xi1>
  %zero = idx.constant 0.0 : tensor<4x4xf32>
  %a = idx.select %rows, %x, %zero : tensor<4x4xf32>
  %r = idx.reshape %a : tensor<4x2x2xf32>
  %split = idx.broadcast %m axes [1, 2] : tensor<4x2x2xi1>
  %none = idx.constant 0.0 : tensor<4x2x2xf32>
  %b = idx.select %split, %r, %none : tensor<4x2x2xf32>
  %columns = idx.broadcast %m axes [0] : tensor<4x4xi1>
  %c = idx.select %columns, %a, %zero : tensor<4x4xf32>
  %minus = idx.constant -0.0 : tensor<4x4xf32>
  %d = idx.select %rows, %a, %minus : tensor<4x4xf32>
  return %b, %c, %d : tensor<4x2x2xf32>, tensor<4x4xf32>, tensor<4x4xf32>
}
