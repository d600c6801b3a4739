// RUN: idxc opt %s -p index-gemm | filecheck %s

// CHECK-LABEL: @forward(
// CHECK-NEXT:    %[[PLAN:.*]] = idx.plan %kind wrap origin "w[kind]" : !idx.plan<"E", 7>
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %x, %w "ak,bkn->an" by %[[PLAN]] pairing "ab"
// CHECK-NEXT:    return %[[R]]
func.func @forward(
    %x: tensor<?x4xf32, #idx.dims<"E">>, %w: tensor<7x4x5xf32>,
    %kind: tensor<?xi64, #idx.dims<"E">>) -> tensor<?x5xf32, #idx.dims<"E">> {
  %rows = idx.reshape %x : tensor<?x1x4xf32, #idx.dims<"E">>
  %picked = idx.gather %w[%kind] axis 0 wrap origin "w[kind]" : tensor<?x4x5xf32>
  %r = idx.bmm %rows, %picked "bmk,bkn->bmn" : tensor<?x1x5xf32>
  %y = idx.reshape %r : tensor<?x5xf32, #idx.dims<"E">>
  return %y : tensor<?x5xf32, #idx.dims<"E">>
}

// CHECK-LABEL: @gradients(
// CHECK-NEXT:    %[[P:.*]] = idx.plan %kind
// CHECK-NEXT:    %[[DX:.*]] = idx.bmm %g, %w "an,bkn->ak" by %[[P]] pairing "ab"
// CHECK-NEXT:    %[[Q:.*]] = idx.plan %kind
// CHECK-NEXT:    %[[DW:.*]] = idx.bmm %x, %g "ak,an->bkn" by %[[Q]] pairing "ab"
// CHECK-NEXT:    return %[[DX]], %[[DW]]
func.func @gradients(
    %x: tensor<9x4xf32>, %w: tensor<7x4x5xf32>, %kind: tensor<9xi64>,
    %g: tensor<9x5xf32>) -> (tensor<9x4xf32>, tensor<7x4x5xf32>) {
  %picked = idx.gather %w[%kind] axis 0 : tensor<9x4x5xf32>
  %t = idx.permute %picked order [0, 2, 1] : tensor<9x5x4xf32>
  %dx = idx.bmm %g, %t "en,enk->ek" : tensor<9x4xf32>
  %outer = idx.bmm %x, %g "ek,en->ekn" : tensor<9x4x5xf32>
  %zero = idx.constant 0.0 : tensor<7x4x5xf32>
  %dw = idx.scatter_add %zero[%kind], %outer axis 0 : tensor<7x4x5xf32>
  return %dx, %dw : tensor<9x4xf32>, tensor<7x4x5xf32>
}

// CHECK-LABEL: @base_is_kept(
// CHECK-NEXT:    idx.plan
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %x, %g "ak,an->bkn" by
// CHECK-NEXT:    idx.add %base, %[[R]]
func.func @base_is_kept(
    %base: tensor<7x4x5xf32>, %x: tensor<9x4xf32>, %g: tensor<9x5xf32>,
    %kind: tensor<9xi64>) -> tensor<7x4x5xf32> {
  %outer = idx.bmm %x, %g "ek,en->ekn" : tensor<9x4x5xf32>
  %r = idx.scatter_add %base[%kind], %outer axis 0 : tensor<7x4x5xf32>
  return %r : tensor<7x4x5xf32>
}

// CHECK-LABEL: @cast_moves_to_the_table(
// CHECK-NEXT:    idx.plan
// CHECK-NEXT:    %[[W:.*]] = idx.cast %w : tensor<7x4x5xbf16>
// CHECK-NEXT:    idx.bmm %x, %[[W]] "ak,bkn->an" by
func.func @cast_moves_to_the_table(
    %x: tensor<9x4xbf16>, %w: tensor<7x4x5xf32>, %kind: tensor<9xi64>) -> tensor<9x5xbf16> {
  %picked = idx.gather %w[%kind] axis 0 : tensor<9x4x5xf32>
  %half = idx.cast %picked : tensor<9x4x5xbf16>
  %r = idx.bmm %x, %half "ek,ekn->en" : tensor<9x5xbf16>
  return %r : tensor<9x5xbf16>
}

// CHECK-LABEL: @the_larger_gather_gets_the_plan(
// CHECK-NEXT:    %rows = idx.gather %x[%source]
// CHECK-NEXT:    %[[PLAN:.*]] = idx.plan %kind
// CHECK-NEXT:    idx.bmm %w, %rows "amk,bkn->bmn" by %[[PLAN]] pairing "ba"
func.func @the_larger_gather_gets_the_plan(
    %w: tensor<7x8x4xf32>, %x: tensor<6x4x2xf32>, %kind: tensor<9xi64>,
    %source: tensor<9xi64>) -> tensor<9x8x2xf32> {
  %picked = idx.gather %w[%kind] axis 0 : tensor<9x8x4xf32>
  %rows = idx.gather %x[%source] axis 0 : tensor<9x4x2xf32>
  %r = idx.bmm %picked, %rows "emk,ekn->emn" : tensor<9x8x2xf32>
  return %r : tensor<9x8x2xf32>
}

// ---- Where it must not fire ----

// The index selects rows, of k, or vectors: no entry has a matrix of its own.
// CHECK-LABEL: @no_matrices(
// CHECK-NEXT:    %rows = idx.gather
// CHECK-NEXT:    %linear = idx.bmm %rows, %w "ek,kn->en" :
// CHECK-NEXT:    %summed = idx.bmm %rows, %y "em,en->mn" :
// CHECK-NEXT:    %dots = idx.bmm %rows, %y "ek,ek->e" :
// CHECK-NEXT:    return
func.func @no_matrices(
    %x: tensor<7x4xf32>, %i: tensor<9xi64>, %w: tensor<4x5xf32>,
    %y: tensor<9x4xf32>) -> (tensor<9x5xf32>, tensor<4x4xf32>, tensor<9xf32>) {
  %rows = idx.gather %x[%i] axis 0 : tensor<9x4xf32>
  %linear = idx.bmm %rows, %w "ek,kn->en" : tensor<9x5xf32>
  %summed = idx.bmm %rows, %y "em,en->mn" : tensor<4x4xf32>
  %dots = idx.bmm %rows, %y "ek,ek->e" : tensor<9xf32>
  return %linear, %summed, %dots : tensor<9x5xf32>, tensor<4x4xf32>, tensor<9xf32>
}

// Only a sum can be taken inside the product, and only of products that nothing else needs.
// CHECK-LABEL: @other_scatters(
// CHECK-NEXT:    %first = idx.bmm %x, %g "ek,en->ekn" :
// CHECK-NEXT:    %top = idx.scatter_max
// CHECK-NEXT:    %second = idx.bmm %x, %g "ek,en->ekn" :
// CHECK-NEXT:    %total = idx.scatter_add
func.func @other_scatters(
    %base: tensor<7x4x5xf32>, %x: tensor<9x4xf32>, %g: tensor<9x5xf32>,
    %kind: tensor<9xi64>) -> (tensor<7x4x5xf32>, tensor<7x4x5xf32>, tensor<9x4x5xf32>) {
  %first = idx.bmm %x, %g "ek,en->ekn" : tensor<9x4x5xf32>
  %top = idx.scatter_max %base[%kind], %first axis 0 : tensor<7x4x5xf32>
  %second = idx.bmm %x, %g "ek,en->ekn" : tensor<9x4x5xf32>
  %total = idx.scatter_add %base[%kind], %second axis 0 : tensor<7x4x5xf32>
  return %top, %total, %second : tensor<7x4x5xf32>, tensor<7x4x5xf32>, tensor<9x4x5xf32>
}
