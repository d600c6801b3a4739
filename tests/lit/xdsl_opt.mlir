// xdsl-opt finds the dialects and the passes, and lowers a module as `idxc opt` does.

// RUN: idxc opt %examples/gcn.mlir -p differentiate,require-sizes,simplify,index-gemm,fold-permutes,scatter-to-segments,cache-plans,split-gradient,fuse,group,schedule,plan-buffers > %t.ours
// RUN: xdsl-opt %examples/gcn.mlir -p differentiate,require-sizes,simplify,index-gemm,fold-permutes,scatter-to-segments,cache-plans,split-gradient,fuse,group,schedule,plan-buffers > %t.theirs
// RUN: idxc opt %t.theirs | diff %t.ours -

// RUN: xdsl-opt %examples/gcn.mlir -p 'scatter-to-segments{target=hip arch=gfx90a}' | filecheck %s --check-prefix=SORTED
// SORTED: idx.segment_reduce
// RUN: xdsl-opt %examples/gcn.mlir -p 'scatter-to-segments{target=hip}' | filecheck %s --check-prefix=ATOMIC
// ATOMIC: idx.scatter_add
