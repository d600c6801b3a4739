// RUN: not idxc opt %s --split-input-file 2>&1 | filecheck %s
// Each constraint of the batched product.

// CHECK: error: idx.bmm: the layout must look like "bmk,bkn->bmn" (C1)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "mk,kn" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: "bmk" must be 2 different letters (C2)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "bmk,kn->mn" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: axis k is in only one tensor (C3)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "mk,jn->mn" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: axis k has sizes 3 and 2 (C4)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "mk,nk->mn" : tensor<4x3xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: element types differ: f32 and f64 (C5)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "mk,kn->mn" : tensor<4x2xf64>
  func.return
}

// -----
// CHECK: error: idx.bmm: is not defined on i64 (C5)
func.func @f(%i: tensor<5xi64>) {
  %y = idx.bmm %i, %i "k,k->" : tensor<i64>
  func.return
}

// -----
// CHECK: error: idx.bmm: a plan comes with a pairing of two letters (C6)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<3x2xf32>) {
  %y = idx.bmm %x, %w "mk,kn->mn" pairing "mk" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: s must be in two tensors and e in the third (C6)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<6x3x2xf32>, %p: !idx.plan<4, 6>) {
  %y = idx.bmm %x, %w "ek,skn->en" by %p pairing "se" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: the pairing must have the shape [4, 7], but has [4, 6] (C6)
func.func @f(%x: tensor<4x3xf32>, %w: tensor<6x3x2xf32>, %p: !idx.plan<4, 7>) {
  %y = idx.bmm %x, %w "ek,skn->en" by %p pairing "es" : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: an unrolled product has no plan, and 1 to 64 terms (C7)
func.func @f(%x: tensor<4x65xf32>, %w: tensor<65x2xf32>) {
  %y = idx.bmm %x, %w "mk,kn->mn" unrolled : tensor<4x2xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: takes at most a plan and a bias (C6)
func.func @f(%x: tensor<4x4xf16>) {
  %y = "idx.bmm"(%x, %x, %x, %x) <{layout = "mk,kn->mn"}> : (tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf16>, tensor<4x4xf16>) -> tensor<4x4xf16>
  func.return
}

// -----
// CHECK: error: idx.bmm: the bias must have the shape [4, 2], but has [2] (C8)
func.func @f(%x: tensor<4x3xf16>, %w: tensor<3x2xf16>, %b: tensor<2xf16>) {
  %y = idx.bmm %x, %w "mk,kn->mn" plus %b : tensor<4x2xf16>
  func.return
}

// -----
// CHECK: error: idx.bmm: in f32, add the bias with idx.add (C8)
func.func @f(%x: tensor<4x4xf32>) {
  %y = idx.bmm %x, %x "mk,kn->mn" plus %x : tensor<4x4xf32>
  func.return
}

// -----
// CHECK: error: idx.bmm: a sum over each segment's entries takes no bias (C8)
func.func @f(%x: tensor<4x3xf16>, %b: tensor<6x3x3xf16>, %p: !idx.plan<4, 6>) {
  %y = idx.bmm %x, %x "ek,en->skn" by %p pairing "es" plus %b : tensor<6x3x3xf16>
  func.return
}
