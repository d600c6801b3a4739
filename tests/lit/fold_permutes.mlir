// RUN: idxc opt %s -p fold-permutes | filecheck %s

// CHECK-LABEL: @operands(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "mkb,nbk->bmn"
// CHECK-NEXT:    return %[[R]]
func.func @operands(%a: tensor<3x4x2xf32>, %b: tensor<5x2x4xf32>) -> tensor<2x3x5xf32> {
  %x = idx.permute %a order [2, 0, 1] : tensor<2x3x4xf32>
  %t = idx.permute %b order [1, 0, 2] : tensor<2x5x4xf32>
  %y = idx.permute %t order [0, 2, 1] : tensor<2x4x5xf32>
  %r = idx.bmm %x, %y "bmk,bkn->bmn" : tensor<2x3x5xf32>
  return %r : tensor<2x3x5xf32>
}

// CHECK-LABEL: @result(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "bmk,bkn->nbm"
// CHECK-NEXT:    return %[[R]]
func.func @result(%a: tensor<2x3x4xf32>, %b: tensor<2x4x5xf32>) -> tensor<5x2x3xf32> {
  %r = idx.bmm %a, %b "bmk,bkn->bmn" : tensor<2x3x5xf32>
  %p = idx.permute %r order [2, 0, 1] : tensor<5x2x3xf32>
  return %p : tensor<5x2x3xf32>
}

// Attention as torch writes it. The merged batch splits into two letters.
// CHECK-LABEL: @two_batch_axes(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %p, %v "bamk,bkan->bman"
// CHECK-NEXT:    %[[S:.*]] = idx.reshape %[[R]]
// CHECK-NEXT:    return %[[S]]
func.func @two_batch_axes(
    %p: tensor<?x3x4x5xf32, #idx.dims<"B">>,
    %v: tensor<?x5x3x6xf32, #idx.dims<"B">>) -> tensor<?x4x18xf32, #idx.dims<"B">> {
  %x = idx.reshape %p : tensor<?x4x5xf32, #idx.dims<"3*B">>
  %t = idx.permute %v order [0, 2, 1, 3] : tensor<?x3x5x6xf32>
  %y = idx.reshape %t : tensor<?x5x6xf32, #idx.dims<"3*B">>
  %r = idx.bmm %x, %y "bmk,bkn->bmn" : tensor<?x4x6xf32>
  %heads = idx.reshape %r : tensor<?x3x4x6xf32, #idx.dims<"B">>
  %back = idx.permute %heads order [0, 2, 1, 3] : tensor<?x4x3x6xf32>
  %joined = idx.reshape %back : tensor<?x4x18xf32, #idx.dims<"B">>
  return %joined : tensor<?x4x18xf32, #idx.dims<"B">>
}

// The other operand is split to match, which never copies.
// CHECK-LABEL: @one_side_merges(
// CHECK-NEXT:    %[[B:.*]] = idx.reshape %b : tensor<2x3x5xf32>
// CHECK-NEXT:    idx.bmm %a, %[[B]] "kma,kan->mn"
func.func @one_side_merges(%a: tensor<2x4x3xf32>, %b: tensor<6x5xf32>) -> tensor<4x5xf32> {
  %t = idx.permute %a order [1, 0, 2] : tensor<4x2x3xf32>
  %x = idx.reshape %t : tensor<4x6xf32>
  %r = idx.bmm %x, %b "mk,kn->mn" : tensor<4x5xf32>
  return %r : tensor<4x5xf32>
}

// CHECK-LABEL: @broadcast_batch(
// CHECK-NEXT:    idx.bmm %a, %w "bmk,kn->bmn"
// CHECK-NEXT:    return
func.func @broadcast_batch(%a: tensor<2x3x4xf32>, %w: tensor<4x5xf32>) -> tensor<2x3x5xf32> {
  %y = idx.broadcast %w axes [0] : tensor<2x4x5xf32>
  %r = idx.bmm %a, %y "bmk,bkn->bmn" : tensor<2x3x5xf32>
  return %r : tensor<2x3x5xf32>
}

// CHECK-LABEL: @broadcast_both(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %w "mk,kn->mn"
// CHECK-NEXT:    idx.broadcast %[[R]] axes [0]
func.func @broadcast_both(%a: tensor<3x4xf32>, %w: tensor<4x5xf32>) -> tensor<2x3x5xf32> {
  %x = idx.broadcast %a axes [0] : tensor<2x3x4xf32>
  %y = idx.broadcast %w axes [0] : tensor<2x4x5xf32>
  %r = idx.bmm %x, %y "bmk,bkn->bmn" : tensor<2x3x5xf32>
  return %r : tensor<2x3x5xf32>
}

// The gradient of a broadcast operand.
// CHECK-LABEL: @sum_of_batch(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "bmk,bkn->mn"
// CHECK-NEXT:    return %[[R]]
func.func @sum_of_batch(%a: tensor<2x3x4xf32>, %b: tensor<2x4x5xf32>) -> tensor<3x5xf32> {
  %r = idx.bmm %a, %b "bmk,bkn->bmn" : tensor<2x3x5xf32>
  %s = idx.sum %r axes [0] : tensor<3x5xf32>
  return %s : tensor<3x5xf32>
}

// CHECK-LABEL: @unit_axes(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "mk,kn->mn"
// CHECK-NEXT:    idx.reshape %[[R]] : tensor<1x3x5xf32>
func.func @unit_axes(%a: tensor<3x4xf32>, %b: tensor<4x5xf32>) -> tensor<1x3x5xf32> {
  %x = idx.reshape %a : tensor<1x3x4xf32>
  %y = idx.reshape %b : tensor<1x4x5xf32>
  %r = idx.bmm %x, %y "bmk,bkn->bmn" : tensor<1x3x5xf32>
  return %r : tensor<1x3x5xf32>
}

// A slice stays, as the strides that the host passes.
// CHECK-LABEL: @slice_with_gaps(
// CHECK-NEXT:    %s = idx.slice %a
// CHECK-NEXT:    idx.bmm %s, %b "km,kn->mn"
func.func @slice_with_gaps(%a: tensor<4x9xf32>, %b: tensor<4x5xf32>) -> tensor<3x5xf32> {
  %s = idx.slice %a axis 1 start 1 step 3 : tensor<4x3xf32>
  %x = idx.permute %s order [1, 0] : tensor<3x4xf32>
  %r = idx.bmm %x, %b "mk,kn->mn" : tensor<3x5xf32>
  return %r : tensor<3x5xf32>
}

// Half products are not rounded before they are summed.
// CHECK-LABEL: @dot_products(
// CHECK-NEXT:    %[[A:.*]] = idx.cast %a : tensor<2x4xf32>
// CHECK-NEXT:    %[[B:.*]] = idx.cast %b : tensor<2x4xf32>
// CHECK-NEXT:    %[[P:.*]] = idx.mul %[[A]], %[[B]]
// CHECK-NEXT:    %[[S:.*]] = idx.sum %[[P]] axes [1]
// CHECK-NEXT:    idx.cast %[[S]] : tensor<2xbf16>
func.func @dot_products(%a: tensor<2x4xbf16>, %b: tensor<2x4xbf16>) -> tensor<2xbf16> {
  %r = idx.bmm %a, %b "bk,bk->b" : tensor<2xbf16>
  return %r : tensor<2xbf16>
}

// CHECK-LABEL: @outer_products(
// CHECK-NEXT:    %[[A:.*]] = idx.broadcast %a axes [2]
// CHECK-NEXT:    %[[B:.*]] = idx.broadcast %b axes [1]
// CHECK-NEXT:    idx.mul %[[A]], %[[B]]
// CHECK-NEXT:    return
func.func @outer_products(%a: tensor<2x3xf32>, %b: tensor<2x5xf32>) -> tensor<2x3x5xf32> {
  %r = idx.bmm %a, %b "bm,bn->bmn" : tensor<2x3x5xf32>
  return %r : tensor<2x3x5xf32>
}

// CHECK-LABEL: @gathered_rows_times_a_vector(
// CHECK-NEXT:    %rows = idx.gather
// CHECK-NEXT:    %[[Q:.*]] = idx.broadcast %q axes [1]
// CHECK-NEXT:    %[[P:.*]] = idx.mul %rows, %[[Q]]
// CHECK-NEXT:    idx.sum %[[P]] axes [2]
func.func @gathered_rows_times_a_vector(
    %table: tensor<9x4xf32>, %i: tensor<2x3xi64>, %q: tensor<2x4xf32>) -> tensor<2x3xf32> {
  %rows = idx.gather %table[%i] axis 0 : tensor<2x3x4xf32>
  %r = idx.bmm %rows, %q "bmk,bk->bm" : tensor<2x3xf32>
  return %r : tensor<2x3xf32>
}

// ---- Where folding would be wrong ----

// No strides on the source give these rows.
// CHECK-LABEL: @reshape_across_axes(
// CHECK-NEXT:    %t = idx.permute %a
// CHECK-NEXT:    %x = idx.reshape %t
// CHECK-NEXT:    idx.bmm %x, %b "mk,kn->mn"
func.func @reshape_across_axes(%a: tensor<4x6xf32>, %b: tensor<6x5xf32>) -> tensor<4x5xf32> {
  %t = idx.permute %a order [1, 0] : tensor<6x4xf32>
  %x = idx.reshape %t : tensor<4x6xf32>
  %r = idx.bmm %x, %b "mk,kn->mn" : tensor<4x5xf32>
  return %r : tensor<4x5xf32>
}

// k is 2 x 3 on the left and 3 x 2 on the right, so only one side can fold.
// CHECK-LABEL: @splits_disagree(
// CHECK-NEXT:    %y = idx.reshape %b : tensor<6x5xf32>
// CHECK-NEXT:    %[[B:.*]] = idx.reshape %y : tensor<2x3x5xf32>
// CHECK-NEXT:    idx.bmm %a, %[[B]] "mka,kan->mn"
func.func @splits_disagree(%a: tensor<4x2x3xf32>, %b: tensor<3x2x5xf32>) -> tensor<4x5xf32> {
  %x = idx.reshape %a : tensor<4x6xf32>
  %y = idx.reshape %b : tensor<6x5xf32>
  %r = idx.bmm %x, %y "mk,kn->mn" : tensor<4x5xf32>
  return %r : tensor<4x5xf32>
}

// CHECK-LABEL: @result_has_another_user(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "mk,kn->mn"
// CHECK-NEXT:    %p = idx.permute %[[R]]
// CHECK-NEXT:    return %[[R]], %p
func.func @result_has_another_user(
    %a: tensor<3x4xf32>, %b: tensor<4x3xf32>) -> (tensor<3x3xf32>, tensor<3x3xf32>) {
  %r = idx.bmm %a, %b "mk,kn->mn" : tensor<3x3xf32>
  %p = idx.permute %r order [1, 0] : tensor<3x3xf32>
  return %r, %p : tensor<3x3xf32>, tensor<3x3xf32>
}

// Dropping k would lose the sum over it.
// CHECK-LABEL: @broadcast_is_summed(
// CHECK-NEXT:    %[[A:.*]] = idx.broadcast %a axes [0] : tensor<4x3xf32>
// CHECK-NEXT:    idx.bmm %[[A]], %b "km,kn->mn"
func.func @broadcast_is_summed(%a: tensor<3xf32>, %b: tensor<4x5xf32>) -> tensor<3x5xf32> {
  %x = idx.broadcast %a axes [1] : tensor<3x4xf32>
  %r = idx.bmm %x, %b "mk,kn->mn" : tensor<3x5xf32>
  return %r : tensor<3x5xf32>
}

// Only an axis of both operands can be contracted, and only by a sum.
// CHECK-LABEL: @other_reductions(
// CHECK-NEXT:    %[[R:.*]] = idx.bmm %a, %b "bmk,bkn->bmn"
// CHECK-NEXT:    idx.sum %[[R]] axes [1]
// CHECK-NEXT:    %[[Q:.*]] = idx.bmm %a, %b "bmk,bkn->bmn"
// CHECK-NEXT:    idx.max %[[Q]] axes [0]
func.func @other_reductions(
    %a: tensor<2x3x4xf32>, %b: tensor<2x4x5xf32>) -> (tensor<2x5xf32>, tensor<3x5xf32>) {
  %r = idx.bmm %a, %b "bmk,bkn->bmn" : tensor<2x3x5xf32>
  %s = idx.sum %r axes [1] : tensor<2x5xf32>
  %q = idx.bmm %a, %b "bmk,bkn->bmn" : tensor<2x3x5xf32>
  %t = idx.max %q axes [0] : tensor<3x5xf32>
  return %s, %t : tensor<2x5xf32>, tensor<3x5xf32>
}

// A plan counts its entries along one axis.
// CHECK-LABEL: @entries_stay_whole(
// CHECK-NEXT:    %x = idx.reshape %a
// CHECK-NEXT:    idx.bmm %x, %w "ek,snk->en" by %plan pairing "es"
func.func @entries_stay_whole(
    %a: tensor<2x3x4xf32>, %w: tensor<7x5x4xf32>, %plan: !idx.plan<6, 7>) -> tensor<6x5xf32> {
  %x = idx.reshape %a : tensor<6x4xf32>
  %y = idx.permute %w order [0, 2, 1] : tensor<7x4x5xf32>
  %r = idx.bmm %x, %y "ek,skn->en" by %plan pairing "es" : tensor<6x5xf32>
  return %r : tensor<6x5xf32>
}

// As under autocast. The cast keeps its source's order, and so transposes nothing.
// CHECK-LABEL: @cast_of_permute(
// CHECK-NEXT:    %[[B:.*]] = idx.cast %b : tensor<5x4xbf16>
// CHECK-NEXT:    idx.bmm %a, %[[B]] "mk,nk->mn"
func.func @cast_of_permute(%a: tensor<3x4xbf16>, %b: tensor<5x4xf32>) -> tensor<3x5xbf16> {
  %t = idx.permute %b order [1, 0] : tensor<4x5xf32>
  %h = idx.cast %t : tensor<4x5xbf16>
  %r = idx.bmm %a, %h "mk,kn->mn" : tensor<3x5xbf16>
  return %r : tensor<3x5xbf16>
}
