// Rows of three tables that differ in height, width, index type and number of lookups.
//
// Nothing here says "group": idxc finds the independent kernels and launches them together,
// forward and backward.
func.func @group_select(
    %users: tensor<?x32xf32>, %items: tensor<?x64xf32>, %regions: tensor<200x8xf32>,
    %user_ids: tensor<?xi64>, %item_ids: tensor<?xi32>, %region_ids: tensor<?xui8>)
    -> (tensor<?x32xf32>, tensor<?x64xf32>, tensor<?x8xf32>) {
  %u = idx.gather %users[%user_ids] axis 0 : tensor<?x32xf32>
  %i = idx.gather %items[%item_ids] axis 0 : tensor<?x64xf32>
  %r = idx.gather %regions[%region_ids] axis 0 : tensor<?x8xf32>
  func.return %u, %i, %r : tensor<?x32xf32>, tensor<?x64xf32>, tensor<?x8xf32>
}
