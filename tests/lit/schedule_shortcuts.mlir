// RUN: idxc opt %s -p scatter-to-segments,fuse,schedule --split-input-file | filecheck %s
// The stages that the CPU takes in place of the general ones, where a call suits them.

// Narrow rows need no sort.
// CHECK-LABEL: func.func @narrow
// CHECK: sched.stage main when unsorted
// CHECK-NEXT: sched.accumulator add axes [0, 2]
// CHECK-NEXT: sched.for (%{{\w+}}, %{{\w+}}) axes [0, 1]
func.func @narrow(%x: tensor<?x3xf32>, %i: tensor<?xi64>, %u: tensor<?x3xf32>) -> tensor<?x3xf32> {
  %y = idx.scatter_add %x[%i], %u axis 0 : tensor<?x3xf32>
  func.return %y : tensor<?x3xf32>
}

// -----
// CHECK-LABEL: func.func @wide
// CHECK-NOT: when
func.func @wide(%x: tensor<?x9xf32>, %i: tensor<?xi64>, %u: tensor<?x9xf32>) -> tensor<?x9xf32> {
  %y = idx.scatter_add %x[%i], %u axis 0 : tensor<?x9xf32>
  func.return %y : tensor<?x9xf32>
}

// -----
// Rows that share an index go four at a time, and the index is checked once.
// CHECK-LABEL: func.func @columns
// CHECK: sched.stage main when bundled
// CHECK: sched.check
// CHECK: sched.parallel axes [] tile 4 along 0
// CHECK-NEXT: sched.table
// CHECK: sched.tiles 128 along 1
// CHECK-NEXT: sched.lookup
// CHECK-NOT: sched.check
func.func @columns(%x: tensor<?x?xf32>, %i: tensor<?xi64>) -> tensor<?x?xf32> {
  %y = idx.gather %x[%i] axis 1 : tensor<?x?xf32>
  func.return %y : tensor<?x?xf32>
}

// -----
// A bundle moves elements of four bytes.
// CHECK-LABEL: func.func @columns_of_doubles
// CHECK-NOT: bundled
func.func @columns_of_doubles(%x: tensor<?x?xf64>, %i: tensor<?xi64>) -> tensor<?x?xf64> {
  %y = idx.gather %x[%i] axis 1 : tensor<?x?xf64>
  func.return %y : tensor<?x?xf64>
}
