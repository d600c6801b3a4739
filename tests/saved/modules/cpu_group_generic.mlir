"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?xi64, #idx.dims<"d1">>, tensor<?xi32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?xi64, #idx.dims<"d1">>, tensor<?x9xf32, #idx.dims<"B">>, tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>)}> ({
  ^bb0(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>):
    %0 = "idx.plan"(%kind) <{cached}> : (tensor<?xi64, #idx.dims<"d1">>) -> !idx.plan<"d1", "d2">
    %1 = "idx.plan"(%dst) <{origin = "idx.scatter_add", cached}> : (tensor<?xi32, #idx.dims<"d1">>) -> !idx.plan<"d1", "d0">
    %rows = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"d1", 4>}> ({
    ^bb0(%o: i64, %f: i64):
      %2 = "idx.load"(%src, %o) : (tensor<?xi64, #idx.dims<"d1">>, i64) -> i64
      %3 = "idx.check_index"(%2) <{origin = "idx.gather", bound = #idx.dims<"d0">, wrap}> : (i64) -> i64
      %4 = "idx.load"(%x, %3, %f) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      "idx.store"(%4, %o, %f) <{number = 0 : i64}> : (f32, i64, i64) -> ()
    }) : () -> tensor<?x4xf32, #idx.dims<"d1">>
    %product = "idx.bmm"(%rows, %w, %0) <{layout = "ak,bnk->an", pairing = "ab"}> : (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, !idx.plan<"d1", "d2">) -> tensor<?x4xf32, #idx.dims<"d1">>
    %most, %picked = "idx.group"() ({
      %most_1 = "idx.fused"(%1) <{roles = ["segment", "entry", "feature"], extents = #idx.dims<"d0", "d1", 4>}> ({
      ^bb0(%s: i64, %e: i64, %f_1: i64):
        %5 = "idx.load"(%product, %e, %f_1) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
        %6 = "idx.tanh"(%5) : (f32) -> f32
        %7 = "idx.reduce"(%6, %e) <{kind = "add"}> : (f32, i64) -> f32
        %8 = "idx.load"(%x, %s, %f_1) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
        %9 = "idx.add"(%8, %7) : (f32, f32) -> f32
        %10 = "idx.load"(%rows, %e, %f_1) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
        %11 = "idx.reduce"(%10, %e) <{kind = "max"}> : (f32, i64) -> f32
        %12 = "idx.maximum"(%9, %11) : (f32, f32) -> f32
        "idx.store"(%12, %s, %f_1) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      }) : (!idx.plan<"d1", "d0">) -> tensor<?x4xf32, #idx.dims<"d0">>
      %picked_1 = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"B", 3>}> ({
      ^bb0(%o_1: i64, %f_2: i64):
        %13 = "idx.load"(%picks, %o_1, %f_2) : (tensor<?x3xi64, #idx.dims<"B">>, i64, i64) -> i64
        %14 = "idx.check_index"(%13) <{origin = "idx.gather", bound = #idx.dims<9>}> : (i64) -> i64
        %15 = "idx.load"(%scores, %o_1, %14) : (tensor<?x9xf32, #idx.dims<"B">>, i64, i64) -> f32
        "idx.store"(%15, %o_1, %f_2) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      }) : () -> tensor<?x3xf32, #idx.dims<"B">>
      "idx.yield"(%most_1, %picked_1) : (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) -> ()
    }) : () -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>)
    "func.return"(%most, %picked) : (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) -> ()
  }) : () -> ()
  "func.func"() <{sym_name = "main_forward", function_type = (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?xi64, #idx.dims<"d1">>, tensor<?xi32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?xi64, #idx.dims<"d1">>, tensor<?x9xf32, #idx.dims<"B">>, tensor<?x3xi64, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>)}> ({
  ^bb0(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %kind: tensor<?xi64, #idx.dims<"d1">>, %scores: tensor<?x9xf32, #idx.dims<"B">>, %picks: tensor<?x3xi64, #idx.dims<"B">>):
    %0 = "idx.plan"(%kind) <{cached}> : (tensor<?xi64, #idx.dims<"d1">>) -> !idx.plan<"d1", "d2">
    %1 = "idx.plan"(%dst) <{origin = "idx.scatter_add", cached}> : (tensor<?xi32, #idx.dims<"d1">>) -> !idx.plan<"d1", "d0">
    %rows = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"d1", 4>}> ({
    ^bb0(%o: i64, %f: i64):
      %2 = "idx.load"(%src, %o) : (tensor<?xi64, #idx.dims<"d1">>, i64) -> i64
      %3 = "idx.check_index"(%2) <{origin = "idx.gather", bound = #idx.dims<"d0">, wrap}> : (i64) -> i64
      %4 = "idx.load"(%x, %3, %f) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      "idx.store"(%4, %o, %f) <{number = 0 : i64}> : (f32, i64, i64) -> ()
    }) : () -> tensor<?x4xf32, #idx.dims<"d1">>
    %product = "idx.bmm"(%rows, %w, %0) <{layout = "ak,bnk->an", pairing = "ab"}> : (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, !idx.plan<"d1", "d2">) -> tensor<?x4xf32, #idx.dims<"d1">>
    %sums, %most, %picked = "idx.group"() ({
      %sums_1, %most_1 = "idx.fused"(%1) <{roles = ["segment", "entry", "feature"], extents = #idx.dims<"d0", "d1", 4>}> ({
      ^bb0(%s: i64, %e: i64, %f_1: i64):
        %5 = "idx.load"(%product, %e, %f_1) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
        %6 = "idx.tanh"(%5) : (f32) -> f32
        %7 = "idx.reduce"(%6, %e) <{kind = "add"}> : (f32, i64) -> f32
        %8 = "idx.load"(%x, %s, %f_1) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
        %9 = "idx.add"(%8, %7) : (f32, f32) -> f32
        %10 = "idx.load"(%rows, %e, %f_1) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
        %11 = "idx.reduce"(%10, %e) <{kind = "max"}> : (f32, i64) -> f32
        %12 = "idx.maximum"(%9, %11) : (f32, f32) -> f32
        "idx.store"(%9, %s, %f_1) <{number = 0 : i64}> : (f32, i64, i64) -> ()
        "idx.store"(%12, %s, %f_1) <{number = 1 : i64}> : (f32, i64, i64) -> ()
      }) : (!idx.plan<"d1", "d0">) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>)
      %picked_1 = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"B", 3>}> ({
      ^bb0(%o_1: i64, %f_2: i64):
        %13 = "idx.load"(%picks, %o_1, %f_2) : (tensor<?x3xi64, #idx.dims<"B">>, i64, i64) -> i64
        %14 = "idx.check_index"(%13) <{origin = "idx.gather", bound = #idx.dims<9>}> : (i64) -> i64
        %15 = "idx.load"(%scores, %o_1, %14) : (tensor<?x9xf32, #idx.dims<"B">>, i64, i64) -> f32
        "idx.store"(%15, %o_1, %f_2) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      }) : () -> tensor<?x3xf32, #idx.dims<"B">>
      "idx.yield"(%sums_1, %most_1, %picked_1) : (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) -> ()
    }) : () -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>)
    "func.return"(%most, %picked, %0, %product, %1, %sums) : (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>) -> ()
  }) {idx.forward_of = "main"} : () -> ()
  "func.func"() <{sym_name = "main_backward", function_type = (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?xi64, #idx.dims<"d1">>, tensor<?xi32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x3xi64, #idx.dims<"B">>, tensor<?x4xf32, #idx.dims<"d0">>, !idx.plan<"d1", "d2">, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d0">, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x3xf32, #idx.dims<"B">>) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>)}> ({
  ^bb0(%x: tensor<?x4xf32, #idx.dims<"d0">>, %src: tensor<?xi64, #idx.dims<"d1">>, %dst: tensor<?xi32, #idx.dims<"d1">>, %w: tensor<?x4x4xf32, #idx.dims<"d2">>, %picks: tensor<?x3xi64, #idx.dims<"B">>, %most: tensor<?x4xf32, #idx.dims<"d0">>, %0: !idx.plan<"d1", "d2">, %product: tensor<?x4xf32, #idx.dims<"d1">>, %1: !idx.plan<"d1", "d0">, %sums: tensor<?x4xf32, #idx.dims<"d0">>, %2: tensor<?x4xf32, #idx.dims<"d0">>, %3: tensor<?x3xf32, #idx.dims<"B">>):
    %4 = "idx.plan"(%src) <{origin = "idx.scatter_add", wrap, cached}> : (tensor<?xi64, #idx.dims<"d1">>) -> !idx.plan<"d1", "d0">
    %rows, %5 = "idx.group"() ({
      %rows_1 = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"d1", 4>}> ({
      ^bb0(%o: i64, %f: i64):
        %6 = "idx.load"(%src, %o) : (tensor<?xi64, #idx.dims<"d1">>, i64) -> i64
        %7 = "idx.check_index"(%6) <{origin = "idx.gather", bound = #idx.dims<"d0">, wrap}> : (i64) -> i64
        %8 = "idx.load"(%x, %7, %f) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
        "idx.store"(%8, %o, %f) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      }) : () -> tensor<?x4xf32, #idx.dims<"d1">>
      %9 = "idx.fused"() <{roles = ["outer", "segment", "entry"], extents = #idx.dims<"B", 9, 3>}> ({
      ^bb0(%o_1: i64, %s: i64, %e: i64):
        %10 = "idx.load"(%picks, %o_1, %e) : (tensor<?x3xi64, #idx.dims<"B">>, i64, i64) -> i64
        %11 = "idx.check_index"(%10) <{origin = "idx.scatter_add", bound = #idx.dims<9>}> : (i64) -> i64
        %12 = "idx.load"(%3, %o_1, %e) : (tensor<?x3xf32, #idx.dims<"B">>, i64, i64) -> f32
        %13 = "idx.reduce"(%12, %e) <{kind = "add"}> : (f32, i64) -> f32
        "idx.key"(%11) : (i64) -> ()
        "idx.store"(%13, %o_1, %s) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      }) : () -> tensor<?x9xf32, #idx.dims<"B">>
      "idx.yield"(%rows_1, %9) : (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x9xf32, #idx.dims<"B">>) -> ()
    }) : () -> (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x9xf32, #idx.dims<"B">>)
    %14, %15 = "idx.fused"(%1) <{roles = ["segment", "entry", "feature"], extents = #idx.dims<"d0", "d1", 4>}> ({
    ^bb0(%s_1: i64, %e_1: i64, %f_1: i64):
      %16 = "idx.load"(%rows, %e_1, %f_1) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
      %17 = "idx.load"(%most, %s_1, %f_1) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %18 = "idx.eq"(%16, %17) : (f32, f32) -> i1
      %19 = "idx.ne"(%16, %16) : (f32, f32) -> i1
      %20 = "idx.or"(%18, %19) : (i1, i1) -> i1
      %21 = "idx.cast"(%20) : (i1) -> i64
      %22 = "idx.reduce"(%21, %e_1) <{kind = "add"}> : (i64, i64) -> i64
      %23 = "idx.load"(%sums, %s_1, %f_1) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %24 = "idx.eq"(%23, %17) : (f32, f32) -> i1
      %25 = "idx.ne"(%23, %23) : (f32, f32) -> i1
      %26 = "idx.or"(%24, %25) : (i1, i1) -> i1
      %27 = "idx.cast"(%26) : (i1) -> i64
      %28 = "idx.add"(%27, %22) : (i64, i64) -> i64
      %29 = "idx.load"(%2, %s_1, %f_1) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %30 = "idx.constant"() <{value = 1 : i64}> : () -> i64
      %31 = "idx.maximum"(%28, %30) : (i64, i64) -> i64
      %32 = "idx.cast"(%31) : (i64) -> f32
      %33 = "idx.div"(%29, %32) : (f32, f32) -> f32
      %34 = "idx.constant"() <{value = 0.000000e+00 : f64}> : () -> f32
      %35 = "idx.select"(%26, %33, %34) : (i1, f32, f32) -> f32
      "idx.store"(%33, %s_1, %f_1) <{number = 0 : i64}> : (f32, i64, i64) -> ()
      "idx.store"(%35, %s_1, %f_1) <{number = 1 : i64}> : (f32, i64, i64) -> ()
    }) : (!idx.plan<"d1", "d0">) -> (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4xf32, #idx.dims<"d0">>)
    %36 = "idx.fused"() <{roles = ["outer", "feature"], extents = #idx.dims<"d1", 4>}> ({
    ^bb0(%o_2: i64, %f_2: i64):
      %37 = "idx.load"(%dst, %o_2) : (tensor<?xi32, #idx.dims<"d1">>, i64) -> i32
      %38 = "idx.check_index"(%37) <{origin = "idx.gather", bound = #idx.dims<"d0">}> : (i32) -> i64
      %39 = "idx.load"(%15, %38, %f_2) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %40 = "idx.constant"() <{value = 1.000000e+00 : f64}> : () -> f32
      %41 = "idx.load"(%product, %o_2, %f_2) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
      %42 = "idx.tanh"(%41) : (f32) -> f32
      %43 = "idx.mul"(%42, %42) : (f32, f32) -> f32
      %44 = "idx.sub"(%40, %43) : (f32, f32) -> f32
      %45 = "idx.mul"(%39, %44) : (f32, f32) -> f32
      "idx.store"(%45, %o_2, %f_2) <{number = 0 : i64}> : (f32, i64, i64) -> ()
    }) : () -> tensor<?x4xf32, #idx.dims<"d1">>
    %46 = "idx.bmm"(%36, %w, %0) <{layout = "an,bnk->ak", pairing = "ab"}> : (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4x4xf32, #idx.dims<"d2">>, !idx.plan<"d1", "d2">) -> tensor<?x4xf32, #idx.dims<"d1">>
    %47 = "idx.bmm"(%rows, %36, %0) <{layout = "ak,an->bnk", pairing = "ab"}> : (tensor<?x4xf32, #idx.dims<"d1">>, tensor<?x4xf32, #idx.dims<"d1">>, !idx.plan<"d1", "d2">) -> tensor<?x4x4xf32, #idx.dims<"d2">>
    %48 = "idx.fused"(%4) <{roles = ["segment", "entry", "feature"], extents = #idx.dims<"d0", "d1", 4>}> ({
    ^bb0(%s_2: i64, %e_2: i64, %f_3: i64):
      %49 = "idx.load"(%rows, %e_2, %f_3) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
      %50 = "idx.load"(%dst, %e_2) : (tensor<?xi32, #idx.dims<"d1">>, i64) -> i32
      %51 = "idx.check_index"(%50) <{origin = "idx.gather", bound = #idx.dims<"d0">}> : (i32) -> i64
      %52 = "idx.load"(%most, %51, %f_3) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %53 = "idx.eq"(%49, %52) : (f32, f32) -> i1
      %54 = "idx.ne"(%49, %49) : (f32, f32) -> i1
      %55 = "idx.or"(%53, %54) : (i1, i1) -> i1
      %56 = "idx.load"(%14, %51, %f_3) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %57 = "idx.constant"() <{value = 0.000000e+00 : f64}> : () -> f32
      %58 = "idx.select"(%55, %56, %57) : (i1, f32, f32) -> f32
      %59 = "idx.load"(%46, %e_2, %f_3) : (tensor<?x4xf32, #idx.dims<"d1">>, i64, i64) -> f32
      %60 = "idx.add"(%58, %59) : (f32, f32) -> f32
      %61 = "idx.reduce"(%60, %e_2) <{kind = "add"}> : (f32, i64) -> f32
      %62 = "idx.load"(%15, %s_2, %f_3) : (tensor<?x4xf32, #idx.dims<"d0">>, i64, i64) -> f32
      %63 = "idx.add"(%62, %61) : (f32, f32) -> f32
      "idx.store"(%63, %s_2, %f_3) <{number = 0 : i64}> : (f32, i64, i64) -> ()
    }) : (!idx.plan<"d1", "d0">) -> tensor<?x4xf32, #idx.dims<"d0">>
    "func.return"(%48, %47, %5) : (tensor<?x4xf32, #idx.dims<"d0">>, tensor<?x4x4xf32, #idx.dims<"d2">>, tensor<?x9xf32, #idx.dims<"B">>) -> ()
  }) {idx.backward_of = "main", idx.saved = [0 : i64, 1 : i64, 2 : i64, 3 : i64, 6 : i64, 7 : i64, 9 : i64, 10 : i64, 11 : i64, 12 : i64], idx.inputs = [0 : i64, 3 : i64, 5 : i64], idx.outputs = [0 : i64, 1 : i64]} : () -> ()
}) : () -> ()
