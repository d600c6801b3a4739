// RUN: idxc opt %s -p simplify | filecheck %s
// RUN: idxc opt %s -p simplify --target triton | filecheck %s --check-prefix GPU

// CHECK:      %tested = idx.check_divisor %b
// CHECK-NEXT: %q = idx.floordiv %three, %tested
// GPU:        %three = idx.constant 3
// GPU-NEXT:   %q = idx.floordiv %three, %b
func.func @f(%b: tensor<4xi64>) -> tensor<4xi64> {
  %three = idx.constant 3 : tensor<4xi64>
  %known = idx.check_divisor %three : tensor<4xi64>
  %tested = idx.check_divisor %b : tensor<4xi64>
  %q = idx.floordiv %known, %tested : tensor<4xi64>
  func.return %q : tensor<4xi64>
}
