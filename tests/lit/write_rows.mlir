// RUN: not idxc opt %s --split-input-file -p fuse,write-rows,write-rows > %t 2> %t.errors
// RUN: filecheck %s < %t
// RUN: filecheck %s --check-prefix ERROR < %t.errors

// CHECK-LABEL: @own_rows(
// CHECK-SAME:    -> tensor<100x4xf32>
// CHECK-SAME:    idx.rows_written = [0
// CHECK:         idx.fused into %table
func.func @own_rows(%table: tensor<100x4xf32>, %ids: tensor<5xi64>, %g: tensor<5x4xf32>) -> tensor<5x4xf32>
    attributes {idx.row_tables = [0], idx.row_ids = [1]} {
  %rows = idx.gather %table[%ids] axis 0 : tensor<5x4xf32>
  %new = idx.sub %rows, %g : tensor<5x4xf32>
  return %new : tensor<5x4xf32>
}

// Another thread might have written the row that this one reads.
// CHECK-LABEL: @other_rows(
// CHECK-SAME:    idx.rows_written = []
// CHECK-NOT:     into
func.func @other_rows(%table: tensor<100x4xf32>, %ids: tensor<5xi64>, %others: tensor<5xi64>) -> tensor<5x4xf32>
    attributes {idx.row_tables = [0], idx.row_ids = [1]} {
  %rows = idx.gather %table[%others] axis 0 : tensor<5x4xf32>
  return %rows : tensor<5x4xf32>
}

// CHECK-LABEL: @not_asked(
// CHECK-NOT:     into
func.func @not_asked(%table: tensor<100x4xf32>, %ids: tensor<5xi64>) -> tensor<5x4xf32> {
  %rows = idx.gather %table[%ids] axis 0 : tensor<5x4xf32>
  return %rows : tensor<5x4xf32>
}

// -----
// ERROR: @too_wide: idx.row_tables and idx.row_ids must give, for each result, a table with such rows
func.func @too_wide(%table: tensor<100x4xf32>, %ids: tensor<5xi64>, %g: tensor<5x8xf32>) -> tensor<5x8xf32>
    attributes {idx.row_tables = [0], idx.row_ids = [1]} {
  %new = idx.neg %g : tensor<5x8xf32>
  return %new : tensor<5x8xf32>
}
