// RUN: idxc opt %s -p move-products | filecheck %s

// A row that no entry reads is zeroed, so that a NaN in it reaches no gradient.
// CHECK-LABEL: @gathered(
// CHECK:         %[[COUNT:.*]] = idx.scatter_add %{{.*}}[%i]
// CHECK:         idx.ne %[[COUNT]]
// CHECK:         %[[ROWS:.*]] = idx.select %{{.*}}, %x,
// CHECK:         %[[Y:.*]] = idx.bmm %[[ROWS]], %w {{.*}} : tensor<10x5xf32>
// CHECK-NEXT:    idx.gather %[[Y]][%i] axis 0 wrap origin "x[i]" : tensor<40x5xf32>
func.func @gathered(%x: tensor<10x4xf32>, %i: tensor<40xi64>, %w: tensor<4x5xf32>) -> tensor<40x5xf32> {
  %rows = idx.gather %x[%i] axis 0 wrap origin "x[i]" : tensor<40x4xf32>
  %y = idx.bmm %rows, %w "ek,kn->en" : tensor<40x5xf32>
  return %y : tensor<40x5xf32>
}

// The gathered piece moves. The difference could cancel, so it stays, in one product with `%e`.
// CHECK-LABEL: @joined(
// CHECK:         idx.bmm {{.*}} : tensor<10x5xf32>
// CHECK:         %[[REST:.*]] = idx.concat %difference, %e
// CHECK:         idx.bmm %[[REST]], {{.*}} : tensor<40x5xf32>
// CHECK-NOT:     idx.bmm
func.func @joined(%x: tensor<10x4xf32>, %i: tensor<40xi64>, %j: tensor<40xi64>,
                  %e: tensor<40x2xf32>, %w: tensor<5x10xf32>) -> tensor<40x5xf32> {
  %a = idx.gather %x[%i] axis 0 : tensor<40x4xf32>
  %b = idx.gather %x[%j] axis 0 : tensor<40x4xf32>
  %difference = idx.sub %b, %a : tensor<40x4xf32>
  %all = idx.concat %a, %difference, %e axis 1 : tensor<40x10xf32>
  %y = idx.bmm %all, %w "ek,nk->en" : tensor<40x5xf32>
  return %y : tensor<40x5xf32>
}

// CHECK-LABEL: @two_layers(
// CHECK:         idx.bmm {{.*}} : tensor<10x4xf32>
// CHECK:         idx.tanh {{.*}} : tensor<10x4xf32>
// CHECK:         idx.bmm {{.*}} : tensor<10x4xf32>
// CHECK-NEXT:    idx.gather
func.func @two_layers(%x: tensor<10x4xf32>, %i: tensor<40xi64>, %w: tensor<4x4xf32>) -> tensor<40x4xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x4xf32>
  %h = idx.bmm %rows, %w "ek,kn->en" : tensor<40x4xf32>
  %t = idx.tanh %h : tensor<40x4xf32>
  %y = idx.bmm %t, %w "ek,kn->en" : tensor<40x4xf32>
  return %y : tensor<40x4xf32>
}

// CHECK-LABEL: @scattered(
// CHECK:         %[[SUMS:.*]] = idx.scatter_add %{{.*}}[%i], %m {{.*}} : tensor<10x16xf32>
// CHECK-NEXT:    idx.bmm %[[SUMS]], %w {{.*}} : tensor<10x16xf32>
func.func @scattered(%base: tensor<10x16xf32>, %i: tensor<90xi64>, %m: tensor<90x16xf32>,
                     %w: tensor<16x16xf32>) -> tensor<10x16xf32> {
  %messages = idx.bmm %m, %w "ek,kn->en" : tensor<90x16xf32>
  %y = idx.scatter_add %base[%i], %messages axis 0 : tensor<10x16xf32>
  return %y : tensor<10x16xf32>
}

// The matrix of each entry is never made.
// CHECK-LABEL: @generated(
// CHECK-NOT:     idx.bmm {{.*}}%w
// CHECK:         %[[OUTER:.*]] = idx.scatter_add {{.*}} : tensor<10x8x16xf32>
// CHECK-NEXT:    idx.bmm %[[OUTER]], %w {{.*}} : tensor<10x32xf32>
func.func @generated(%base: tensor<10x32xf32>, %i: tensor<90xi64>, %m: tensor<90x16xf32>,
                     %h: tensor<90x8xf32>, %w: tensor<8x16x32xf32>) -> tensor<10x32xf32> {
  %matrices = idx.bmm %h, %w "eh,hkn->ekn" : tensor<90x16x32xf32>
  %messages = idx.bmm %m, %matrices "ek,ekn->en" : tensor<90x32xf32>
  %y = idx.scatter_add %base[%i], %messages axis 0 : tensor<10x32xf32>
  return %y : tensor<10x32xf32>
}

// Autocast has rounded the operands, so the pieces may be rounded too. They add up in f32.
// CHECK-LABEL: @autocast(
// CHECK:         idx.bmm {{.*}} : tensor<10x5xbf16>
// CHECK:         idx.bmm {{.*}} : tensor<40x5xbf16>
// CHECK:         idx.add {{.*}} : tensor<40x5xf32>
func.func @autocast(%x: tensor<10x4xf32>, %i: tensor<40xi64>, %e: tensor<40x2xf32>,
                    %w: tensor<6x5xbf16>) -> tensor<40x5xbf16> {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x4xf32>
  %all = idx.concat %rows, %e axis 1 : tensor<40x6xf32>
  %narrow = idx.cast %all : tensor<40x6xbf16>
  %y = idx.bmm %narrow, %w "ek,kn->en" : tensor<40x5xbf16>
  return %y : tensor<40x5xbf16>
}

// These operands are exact, so only the result is rounded.
// CHECK-LABEL: @exact_halves(
// CHECK:         idx.bmm {{.*}} : tensor<10x5xf32>
// CHECK-NEXT:    idx.gather {{.*}} : tensor<40x5xf32>
// CHECK-NEXT:    idx.cast {{.*}} : tensor<40x5xbf16>
func.func @exact_halves(%x: tensor<10x4xbf16>, %i: tensor<40xi64>, %w: tensor<4x5xbf16>)
    -> tensor<40x5xbf16> {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x4xbf16>
  %y = idx.bmm %rows, %w "ek,kn->en" : tensor<40x5xbf16>
  return %y : tensor<40x5xbf16>
}

// A sum could overflow f16, so it stays in f32 even though an operand was rounded.
// CHECK-LABEL: @scattered_f16(
// CHECK:         %[[SUMS:.*]] = idx.scatter_add {{.*}} : tensor<10x16xf32>
// CHECK:         idx.bmm %[[SUMS]], {{.*}} : tensor<10x16xf32>
func.func @scattered_f16(%base: tensor<10x16xf32>, %i: tensor<90xi64>, %m: tensor<90x16xf32>,
                         %w: tensor<16x16xf16>) -> tensor<10x16xf32> {
  %narrow = idx.cast %m : tensor<90x16xf16>
  %messages = idx.bmm %narrow, %w "ek,kn->en" : tensor<90x16xf16>
  %wide = idx.cast %messages : tensor<90x16xf32>
  %y = idx.scatter_add %base[%i], %wide axis 0 : tensor<10x16xf32>
  return %y : tensor<10x16xf32>
}

// None of these moves: the table is larger, its size is unknown, too little is saved to pay for f32,
// the gather picks columns, the scatter is a maximum, or each entry needs the product anyway.
// CHECK-LABEL: @staying(
// CHECK-NOT:     idx.select
// CHECK:         return
func.func @staying(%big: tensor<39x16xf32>, %any: tensor<?x16xf32>, %half: tensor<20x16xbf16>,
                   %x: tensor<10x16xf32>, %i: tensor<40xi64>, %m: tensor<40x16xf32>,
                   %w: tensor<16x16xf32>, %v: tensor<16x16xbf16>)
    -> (tensor<40x16xf32>, tensor<40x16xf32>, tensor<40x16xbf16>, tensor<10x16xf32>,
        tensor<10x16xf32>, tensor<10x16xf32>, tensor<40x16xf32>) {
  %a = idx.gather %big[%i] axis 0 : tensor<40x16xf32>
  %larger = idx.bmm %a, %w "ek,kn->en" : tensor<40x16xf32>
  %b = idx.gather %any[%i] axis 0 : tensor<40x16xf32>
  %unknown = idx.bmm %b, %w "ek,kn->en" : tensor<40x16xf32>
  %c = idx.gather %half[%i] axis 0 : tensor<40x16xbf16>
  %rounded = idx.bmm %c, %v "ek,kn->en" : tensor<40x16xbf16>
  %d = idx.gather %x[%i] axis 1 : tensor<10x40xf32>
  %columns = idx.bmm %d, %m "me,en->mn" : tensor<10x16xf32>
  %p = idx.bmm %m, %w "ek,nk->en" : tensor<40x16xf32>
  %most = idx.scatter_max %x[%i], %p axis 0 : tensor<10x16xf32>
  %q = idx.bmm %m, %w "ek,kn->en" : tensor<40x16xf32>
  %sums = idx.scatter_add %x[%i], %q axis 0 : tensor<10x16xf32>
  return %larger, %unknown, %rounded, %columns, %most, %sums, %q : tensor<40x16xf32>,
    tensor<40x16xf32>, tensor<40x16xbf16>, tensor<10x16xf32>, tensor<10x16xf32>, tensor<10x16xf32>,
    tensor<40x16xf32>
}

// Each component is gathered, mixed and scattered by itself.
// CHECK-LABEL: @components(
// CHECK-NOT:     idx.bmm
// CHECK:         %[[APART:.*]] = idx.stored {{.*}} : tensor<10x16xf32>
// CHECK:         idx.gather %[[APART]][%i] {{.*}} : tensor<40x16xf32>
// CHECK-COUNT-3: idx.scatter_add {{.*}} : tensor<10x16xf32>
// CHECK:         idx.concat {{.*}} : tensor<10x48xf32>
func.func @components(%x: tensor<10x16x3xf32>, %i: tensor<40xi64>, %mix: tensor<40x3x2xf32>,
                      %s: tensor<40x16xf32>, %base: tensor<10x48xf32>) -> tensor<10x48xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x16x3xf32>
  %mixed = idx.bmm %rows, %mix "euc,ecd->eud" : tensor<40x16x2xf32>
  %flat = idx.reshape %mixed : tensor<40x32xf32>
  %all = idx.concat %flat, %s axis 1 : tensor<40x48xf32>
  %y = idx.scatter_add %base[%i], %all axis 0 : tensor<10x48xf32>
  return %y : tensor<10x48xf32>
}

// Windows of wide rows are cut from the table and the weights instead.
// CHECK-LABEL: @windows(
// CHECK-NOT:     tensor<40x32xf32>
// CHECK:         idx.slice %w axis 1 start 0 : tensor<4x16xf32>
// CHECK-NOT:     tensor<40x32xf32>
// CHECK:         idx.slice %w axis 1 start 16 : tensor<4x16xf32>
// CHECK-NOT:     tensor<40x32xf32>
// CHECK:         return
func.func @windows(%x: tensor<10x32xf32>, %i: tensor<40xi64>, %e: tensor<40x4xf32>, %w: tensor<4x32xf32>) -> tensor<40x16xf32> {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x32xf32>
  %filter = idx.bmm %e, %w "ek,kn->en" : tensor<40x32xf32>
  %both = idx.mul %rows, %filter : tensor<40x32xf32>
  %a = idx.slice %both axis 1 start 0 : tensor<40x16xf32>
  %b = idx.slice %both axis 1 start 16 : tensor<40x16xf32>
  %y = idx.div %a, %b : tensor<40x16xf32>
  return %y : tensor<40x16xf32>
}

// Windows that overlap would repeat work, and so would those of a layer with many inputs.
// CHECK-LABEL: @whole_rows(
// CHECK:         idx.slice %rows axis 1 start 0
// CHECK:         idx.slice %rows axis 1 start 8
// CHECK:         idx.slice %filter axis 1 start 0
// CHECK:         idx.slice %filter axis 1 start 16
func.func @whole_rows(%x: tensor<10x32xf32>, %i: tensor<40xi64>, %e: tensor<40x9xf32>, %w: tensor<9x32xf32>)
    -> (tensor<40x16xf32>, tensor<40x16xf32>) {
  %rows = idx.gather %x[%i] axis 0 : tensor<40x32xf32>
  %filter = idx.bmm %e, %w "ek,kn->en" : tensor<40x32xf32>
  %a = idx.slice %rows axis 1 start 0 : tensor<40x16xf32>
  %b = idx.slice %rows axis 1 start 8 : tensor<40x16xf32>
  %c = idx.slice %filter axis 1 start 0 : tensor<40x16xf32>
  %d = idx.slice %filter axis 1 start 16 : tensor<40x16xf32>
  %y = idx.div %a, %b : tensor<40x16xf32>
  %z = idx.div %c, %d : tensor<40x16xf32>
  return %y, %z : tensor<40x16xf32>, tensor<40x16xf32>
}

// Windows of gathered matrices would have the whole table's gradient padded.
// CHECK-LABEL: @experts(
// CHECK:         idx.slice %wide axis 1 start 0
// CHECK:         idx.slice %wide axis 1 start 16
func.func @experts(%w: tensor<3x8x32xf32>, %i: tensor<40xi64>, %x: tensor<40x8xf32>) -> tensor<40x16xf32> {
  %own = idx.gather %w[%i] axis 0 : tensor<40x8x32xf32>
  %wide = idx.bmm %x, %own "ek,ekn->en" : tensor<40x32xf32>
  %gate = idx.slice %wide axis 1 start 0 : tensor<40x16xf32>
  %up = idx.slice %wide axis 1 start 16 : tensor<40x16xf32>
  %y = idx.mul %gate, %up : tensor<40x16xf32>
  return %y : tensor<40x16xf32>
}
