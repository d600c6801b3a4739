builtin.module {
  func.func @main(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) {
    %0 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %1 = idx.plan %dst cached origin "idx.scatter_max" : !idx.plan<"d1", "d0">
    %rows, %2 = idx.group -> tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %rows_1 = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
        %3 = idx.load %src[%o] : i64
        %4 = idx.check_index %3 below "d0" wrap origin "idx.gather" : i64
        %5 = idx.load %x[%4, %f] : f32
        idx.store %5 to 0[%o, %f]
      }
      %6 = idx.fused (%o_1: outer "d0", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
        %7 = idx.load %x[%o_1, %f_1] : f32
        idx.store %7 to 0[%o_1, %f_1]
      }
      idx.yield %rows_1, %6
    }
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %sums, %picked = idx.group -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">> {
      %sums_1 = idx.fused into %2 (%o_2: outer "d1", %f_2: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
        %8 = idx.load %dst[%o_2] : i32
        %9 = idx.check_index %8 below "d0" origin "idx.scatter_add" : i64
        %10 = idx.load %product[%o_2, %f_2] : f32
        %11 = idx.tanh %10 : f32
        idx.store %11 to 0[%9, %f_2] atomic
      }
      %picked_1 = idx.fused (%o_3: outer "B", %f_3: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
        %12 = idx.load %picks[%o_3, %f_3] : i64
        %13 = idx.check_index %12 below 9 origin "idx.gather" : i64
        %14 = idx.load %scores[%o_3, %13] : f32
        idx.store %14 to 0[%o_3, %f_3]
      }
      idx.yield %sums_1, %picked_1
    }
    %most = idx.fused by %1 (%s: segment "d0", %e: entry "d1", %f_4: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %15 = idx.load %rows[%e, %f_4] : f32
      %16 = idx.reduce max %15 over %e : f32
      %17 = idx.load %sums[%s, %f_4] : f32
      %18 = idx.maximum %17, %16 : f32
      idx.store %18 to 0[%s, %f_4]
    }
    func.return %most, %picked : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>
  }
  func.func @main_forward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xf32, #idx.dims<"d0">>) attributes {idx.forward_of = "main"} {
    %0 = idx.plan %kind cached : !idx.plan<"d1", "d2">
    %1 = idx.plan %dst cached origin "idx.scatter_max" : !idx.plan<"d1", "d0">
    %rows, %2 = idx.group -> tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %rows_1 = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
        %3 = idx.load %src[%o] : i64
        %4 = idx.check_index %3 below "d0" wrap origin "idx.gather" : i64
        %5 = idx.load %x[%4, %f] : f32
        idx.store %5 to 0[%o, %f]
      }
      %6 = idx.fused (%o_1: outer "d0", %f_1: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
        %7 = idx.load %x[%o_1, %f_1] : f32
        idx.store %7 to 0[%o_1, %f_1]
      }
      idx.yield %rows_1, %6
    }
    %product = idx.bmm %rows, %w "ak,bnk->an" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %sums, %picked = idx.group -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">> {
      %sums_1 = idx.fused into %2 (%o_2: outer "d1", %f_2: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
        %8 = idx.load %dst[%o_2] : i32
        %9 = idx.check_index %8 below "d0" origin "idx.scatter_add" : i64
        %10 = idx.load %product[%o_2, %f_2] : f32
        %11 = idx.tanh %10 : f32
        idx.store %11 to 0[%9, %f_2] atomic
      }
      %picked_1 = idx.fused (%o_3: outer "B", %f_3: feature 3) -> tensor<?x3xf32, #idx.dims<"B">> {
        %12 = idx.load %picks[%o_3, %f_3] : i64
        %13 = idx.check_index %12 below 9 origin "idx.gather" : i64
        %14 = idx.load %scores[%o_3, %13] : f32
        idx.store %14 to 0[%o_3, %f_3]
      }
      idx.yield %sums_1, %picked_1
    }
    %most = idx.fused by %1 (%s: segment "d0", %e: entry "d1", %f_4: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %15 = idx.load %rows[%e, %f_4] : f32
      %16 = idx.reduce max %15 over %e : f32
      %17 = idx.load %sums[%s, %f_4] : f32
      %18 = idx.maximum %17, %16 : f32
      idx.store %18 to 0[%s, %f_4]
    }
    func.return %most, %picked, %0, %product, %sums : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xf32, #idx.dims<"d0">>
  }
  func.func @main_backward(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %most: tensor<?x4xf32, #idx.dims<"d0">>, %0: !idx.plan<"d1", "d2">, %product: tensor<?x4xf32, #idx.dims<"d1">>, %sums: tensor<?x4xf32, #idx.dims<"d0">>, %1: tensor<?x4xf32, #idx.dims<"d0">>, %2: tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) attributes {idx.backward_of = "main", idx.saved = [0 : i64, 1 : i64, 2 : i64, 3 : i64, 6 : i64, 7 : i64, 9 : i64, 10 : i64, 11 : i64], idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} {
    %rows, %3, %4 = idx.group -> tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xi64, #idx.dims<"d0">>, tensor<?x9xf32, #idx.dims<"B">> {
      %rows_1 = idx.fused (%o: outer "d1", %f: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
        %5 = idx.load %src[%o] : i64
        %6 = idx.check_index %5 below "d0" wrap origin "idx.gather" : i64
        %7 = idx.load %x[%6, %f] : f32
        idx.store %7 to 0[%o, %f]
      }
      %8 = idx.fused (%o_1: outer "d0", %f_1: feature 4) -> tensor<?x4xi64, #idx.dims<"d0">> {
        %9 = idx.load %sums[%o_1, %f_1] : f32
        %10 = idx.load %most[%o_1, %f_1] : f32
        %11 = idx.eq %9, %10 : i1
        %12 = idx.ne %9, %9 : i1
        %13 = idx.or %11, %12 : i1
        %14 = idx.cast %13 : i64
        idx.store %14 to 0[%o_1, %f_1]
      }
      %15 = idx.fused (%o_2: outer "B", %f_2: feature 9) -> tensor<?x9xf32, #idx.dims<"B">> {
        %16 = idx.constant 0.0 : f32
        idx.store %16 to 0[%o_2, %f_2]
      }
      idx.yield %rows_1, %8, %15
    }
    %17, %18 = idx.group -> tensor<?x4xi64, #idx.dims<"d0">>, tensor<?x9xf32, #idx.dims<"B">> {
      %19 = idx.fused into %3 (%o_3: outer "d1", %f_3: feature 4) -> tensor<?x4xi64, #idx.dims<"d0">> {
        %20 = idx.load %dst[%o_3] : i32
        %21 = idx.check_index %20 below "d0" origin "idx.scatter_add" : i64
        %22 = idx.load %rows[%o_3, %f_3] : f32
        %23 = idx.load %most[%21, %f_3] : f32
        %24 = idx.eq %22, %23 : i1
        %25 = idx.ne %22, %22 : i1
        %26 = idx.or %24, %25 : i1
        %27 = idx.cast %26 : i64
        idx.store %27 to 0[%21, %f_3] atomic
      }
      %28 = idx.fused into %4 (%o_4: outer "B", %f_4: feature 3) -> tensor<?x9xf32, #idx.dims<"B">> {
        %29 = idx.load %picks[%o_4, %f_4] : i64
        %30 = idx.check_index %29 below 9 origin "idx.scatter_add" : i64
        %31 = idx.load %2[%o_4, %f_4] : f32
        idx.store %31 to 0[%o_4, %30] atomic
      }
      idx.yield %19, %28
    }
    %32, %33, %34 = idx.fused (%o_5: outer "d0", %f_5: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">> {
      %35 = idx.load %1[%o_5, %f_5] : f32
      %36 = idx.load %17[%o_5, %f_5] : i64
      %37 = idx.constant 1 : i64
      %38 = idx.maximum %36, %37 : i64
      %39 = idx.cast %38 : f32
      %40 = idx.div %35, %39 : f32
      %41 = idx.load %sums[%o_5, %f_5] : f32
      %42 = idx.load %most[%o_5, %f_5] : f32
      %43 = idx.eq %41, %42 : i1
      %44 = idx.ne %41, %41 : i1
      %45 = idx.or %43, %44 : i1
      %46 = idx.constant 0.0 : f32
      %47 = idx.select %45, %40, %46 : f32
      idx.store %40 to 0[%o_5, %f_5]
      idx.store %47 to 1[%o_5, %f_5]
      idx.store %47 to 2[%o_5, %f_5]
    }
    %48 = idx.fused (%o_6: outer "d1", %f_6: feature 4) -> tensor<?x4xf32, #idx.dims<"d1">> {
      %49 = idx.load %dst[%o_6] : i32
      %50 = idx.check_index %49 below "d0" origin "idx.gather" : i64
      %51 = idx.load %33[%50, %f_6] : f32
      %52 = idx.constant 1.0 : f32
      %53 = idx.load %product[%o_6, %f_6] : f32
      %54 = idx.tanh %53 : f32
      %55 = idx.mul %54, %54 : f32
      %56 = idx.sub %52, %55 : f32
      %57 = idx.mul %51, %56 : f32
      idx.store %57 to 0[%o_6, %f_6]
    }
    %58 = idx.bmm %48, %w "an,bnk->ak" by %0 pairing "ab" : tensor<?x4xf32, #idx.dims<"d1">>
    %59 = idx.bmm %rows, %48 "ak,an->bnk" by %0 pairing "ab" : tensor<?x4x4xf32, #idx.dims<"d2">>
    %60 = idx.fused into %34 (%o_7: outer "d1", %f_7: feature 4) -> tensor<?x4xf32, #idx.dims<"d0">> {
      %61 = idx.load %src[%o_7] : i64
      %62 = idx.check_index %61 below "d0" wrap origin "idx.scatter_add" : i64
      %63 = idx.load %rows[%o_7, %f_7] : f32
      %64 = idx.load %dst[%o_7] : i32
      %65 = idx.check_index %64 below "d0" origin "idx.gather" : i64
      %66 = idx.load %most[%65, %f_7] : f32
      %67 = idx.eq %63, %66 : i1
      %68 = idx.ne %63, %63 : i1
      %69 = idx.or %67, %68 : i1
      %70 = idx.load %32[%65, %f_7] : f32
      %71 = idx.constant 0.0 : f32
      %72 = idx.select %69, %70, %71 : f32
      %73 = idx.load %58[%o_7, %f_7] : f32
      %74 = idx.add %72, %73 : f32
      idx.store %74 to 0[%62, %f_7] atomic
    }
    func.return %60, %59, %18 : tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>
  }
}
