// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// What a module must satisfy as a whole, and faults of syntax.

// CHECK: verify_module.mlir:8:20: error: %nothing is undefined, or is used before its definition
// CHECK-NEXT: %y = idx.add %x, %nothing : tensor<4xf32>
// CHECK-NEXT: ^
func.func @f(%x: tensor<4xf32>) {
  %y = idx.add %x, %nothing : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: %z is undefined, or is used before its definition
func.func @f() {
  %y = "idx.neg"(%z) : (tensor<4xf32>) -> tensor<4xf32>
  %z = idx.constant 1.0 : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: SSA value %x is already defined
func.func @f(%x: tensor<4x3xf32>) {
  %x = idx.neg %x : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: unknown op 'idx.gahter': did you mean idx.gather?
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = idx.gahter %x[%i] axis 0 : tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: property 'warp' is not defined
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = "idx.gather"(%x, %i) <{axis = 0, warp}> : (tensor<4x3xf32>, tensor<5xi64>) -> tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: property 'axis' expected
func.func @f(%x: tensor<4x3xf32>, %i: tensor<5xi64>) {
  %y = "idx.gather"(%x, %i) : (tensor<4x3xf32>, tensor<5xi64>) -> tensor<5x3xf32>
  func.return
}

// -----
// CHECK: error: idx.reshape: Expected 1 operand, but got 2
func.func @f(%x: tensor<4x3xf32>) {
  %y = "idx.reshape"(%x, %x) : (tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<12xf32>
  func.return
}

// -----
// CHECK: error: %x has the type tensor<4x3xf32>, not tensor<4x4xf32>
func.func @f(%x: tensor<4x3xf32>) {
  %y = "idx.neg"(%x) : (tensor<4x4xf32>) -> tensor<4x4xf32>
  func.return
}

// -----
// CHECK: error: this integer does not fit in 64 bits
func.func @f(%x: tensor<4x3xf32>) {
  %y = idx.sum %x axes [18446744073709551616] : tensor<3xf32>
  func.return
}

// -----
// CHECK: error: write the number in decimal, or as inf, -inf or nan
func.func @f() {
  %y = idx.constant 0xFF800000 : tensor<3xf32>
  func.return
}

// -----
// CHECK: error: idx.constant: works on tensors, but got f32
func.func @f() {
  %y = idx.constant 1.0 : f32
  func.return
}

// -----
// CHECK: error: idxc has no use for dense
func.func @f() {
  %y = "idx.constant"() <{value = dense<1.0> : tensor<9999999999xf32>}> : () -> tensor<f32>
  func.return
}

// -----
// CHECK: error: func.call: a function holds only idx ops, and one func.return at its end
func.func @f() {
  func.call @f() : () -> ()
  func.return
}

// -----
// CHECK: error: func.func: takes and returns tensors: write tensor<f32> for a scalar
func.func @f(%x: f32) { func.return }

// -----
// CHECK: error: func.func: expected a ranked tensor of
func.func @f(%x: tensor<*xf32>) { func.return }

// -----
// CHECK: error: func.func: expected a ranked tensor of
func.func @f(%x: tensor<4xui32>) { func.return }

// -----
// CHECK: error: func.func: tensor<10000000000x10000000000xf32> has more elements than the limit of 2^60
func.func @f(%x: tensor<10000000000x10000000000xf32>) { func.return }

// -----
// CHECK: error: func.func: #idx.dims must name each ? of
func.func @f(%x: tensor<?x?xf32, #idx.dims<"N">>) { func.return }

// -----
// CHECK: error: func.func: the size -N-1 is negative
func.func @f(%n: !idx.size<"N">, %x: tensor<?xf32, #idx.dims<"-1-N">>) { func.return }

// -----
// CHECK: error: func.func: the only encoding that a tensor can have is #idx.dims
func.func @f(%x: tensor<4xf32, "csr">) { func.return }

// -----
// CHECK: error: 'N**2' is not a size
func.func @f(%x: tensor<?xf32, #idx.dims<"N**2">>) { func.return }

// -----
// CHECK: error: func.func: "if" is reserved: give the size another name
func.func @f(%n: !idx.size<"if">) { func.return }

// -----
// CHECK: error: func.func: no argument binds the size "N"
func.func @f(%x: tensor<?xf32, #idx.dims<"2*N">>) { func.return }

// -----
// CHECK: error: idx.extent: no argument binds the size "M": make it an extent of a tensor argument, add an argument of type !idx.size<"M">, or bind
func.func @f() {
  %y = idx.extent "M" : tensor<i64>
  func.return
}

// -----
// CHECK: error: idx.broadcast: nothing determines a ? of the result
func.func @f(%x: tensor<?xf32>) {
  %y = idx.broadcast %x axes [1] : tensor<?x?xf32>
  func.return
}

// -----
// CHECK: error: idx.reshape: nothing determines a ? of the result
func.func @f(%x: tensor<?xf32>) {
  %y = idx.reshape %x : tensor<?x?xf32>
  func.return
}

// -----
// CHECK: error: idx.gather: axis 1 is not in a tensor of rank 1 (C4)
func.func @f(%x: tensor<?xf32>, %i: tensor<?xi64>) {
  %y = idx.gather %x[%i] axis 1 : tensor<?xf32>
  func.return
}

// -----
// CHECK: error: func.return: returns (tensor<4xf32>), but the function declares (tensor<5xf32>)
func.func @f(%x: tensor<4xf32>) -> tensor<5xf32> { func.return %x : tensor<4xf32> }

// -----
// CHECK: error: func.func: must end with func.return
func.func @f() { %y = idx.constant 0 : tensor<i64> }

// -----
// CHECK: error: func.func: needs a body of one block
func.func private @f(tensor<4xf32>)

// -----
// CHECK: error: func.func: @f is defined twice
func.func @f() { func.return }
func.func @f() { func.return }

// -----
// CHECK: error: idx.constant: a module holds only func.func ops
%y = idx.constant 0 : tensor<i64>

// -----
// CHECK: error: an alias must name a type, an #idx.dims or a location
#pair = [1, 2]

// -----
// CHECK: error: builtin.module: there is no func.func to compile
builtin.module {}

// -----
// CHECK: error: func.func: write idx.typical as in {E = 100000, N = 5000}
func.func @f(%n: !idx.size<"N">) attributes {idx.typical = [5]} {
  func.return
}

// -----
// CHECK: error: func.func: idx.typical has "E", which no argument binds
func.func @f(%n: !idx.size<"N">) attributes {idx.typical = {E = 5}} {
  func.return
}

// -----
// CHECK: error: func.func: the typical "N" must be an i64 from 0 to 2^60
func.func @f(%n: !idx.size<"N">) attributes {idx.typical = {N = -1}} {
  func.return
}

// -----
// CHECK: error: func.func: the typical "N" must be an i64 from 0 to 2^60
func.func @f(%n: !idx.size<"N">) attributes {idx.typical = {N = "5"}} {
  func.return
}

// -----
// CHECK: error: func.func: write idx.volatile_arguments as in [0, 2]
func.func @f(%x: tensor<3xf32>) attributes {idx.volatile_arguments = "x"} {
  func.return
}

// -----
// CHECK: error: func.func: idx.volatile_results has 0, which is no tensor's place
func.func @f(%x: tensor<3xf32>) attributes {idx.volatile_results = [0]} {
  func.return
}

// -----
// CHECK: error: idx.snapshot: the result must have the shape {{.*}} (C1)
func.func @f(%x: tensor<3xf32>) {
  %y = idx.snapshot %x : tensor<4xf32>
  func.return
}

// -----
// CHECK: error: idx.snapshot: element types differ: f32 and f64 (C2)
func.func @f(%x: tensor<3xf32>) {
  %y = idx.snapshot %x : tensor<3xf64>
  func.return
}
