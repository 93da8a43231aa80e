use stepscope::prelude::*;

use crate::inputs::*;

cases! {
    [smooth([real(&[3, 5, 2]), indices(5, &[7])]), smooth([real(&[2, 1]), indices(1, &[0])])],
        |x, i| x.index_select(1, i) => "x.index_select(1, i)";
    [smooth([real(&[5, 3]), indices(5, &[2, 4])]), smooth([real(&[5]), indices(5, &[])])],
        |x, i| x.index_select(0, i) => "x[i]";
    [
        smooth([real(&[3, 5, 2]), indices(5, &[3, 7, 2])]),
        smooth([real(&[3, 5]), indices(5, &[2, 1])]),
        smooth([real(&[3, 5]), indices(5, &[3, 0])]),
    ], |x, i| x.gather(1, i) => "x.gather(1, i)";
    [smooth([real(&[3, 5]), indices(5, &[7]), real(&[3, 7])]), smooth([real(&[2]), indices(2, &[0]), real(&[0])])],
        |x, i, y| x.index_add(-1, i, y) => "x.index_add(-1, i, y)";
    [
        smooth([real(&[3, 5]), indices(3, &[7, 5]), real(&[7, 5])]),
        smooth([real(&[3, 5]), indices(3, &[2, 3]), real(&[2, 3])]),
        smooth([real(&[1]), indices(1, &[9]), real(&[9])]),
    ], |x, i, y| x.scatter_add(0, i, y) => "x.scatter_add(0, i, y)";
    [
        smooth([real(&[2, 4]), given(&[3_i64, 0, 1, 2], &[2, 2]), real(&[2, 2])]),
        edge([indices(9, &[2, 4]), given(&[3_i64, 0], &[1, 2]), indices(9, &[2, 3])]),
    ], |x, i, y| x.scatter(1, i, y) => "x.scatter(1, i, y)";
    [edge([indices(9, &[3, 2]), indices(2, &[3, 7]), indices(99, &[3, 7])])],
        |x, i, y| x.scatter(1, i, y) => "x.scatter(1, i, y)";
    // PyTorch's `scatter` gives a gradient to the values that are overwritten too.
    [smooth([real(&[3]), given(&[2_i64, 0, 2, 2], &[4]), real(&[4])])],
        |x, i, y| x.scatter(0, i, y) => "torch.stack([y[1], x[1], y[3]])";
    [smooth([real(&[3, 4]), indices(4, &[3, 5])])], |x, i| x.scatter(1, i, 0.5) => "x.scatter(1, i, 0.5)";
    [
        smooth([real(&[2, 5, 3]), given(&[4_i64, 0, 2], &[3]), real(&[2, 3, 3])]),
        smooth([real(&[2, 5]), indices(5, &[1]), real(&[2, 1])]),
        smooth([real(&[2, 5]), indices(5, &[0]), real(&[2, 0])]),
        edge([indices(9, &[2, 3]), given(&[2_i64, 1], &[2]), indices(9, &[2, 2])]),
    ], |x, i, y| x.index_copy(1, i, y) => "x.index_copy(1, i, y)";
    [smooth([real(&[3, 2]), given(&[2_i64, 0, 2, 2], &[4]), real(&[4, 2])])],
        |x, i, y| x.index_copy(0, i, y) => "torch.stack([y[1], x[1], y[3]])";
    reductions(true), |x, i, y| x.index_reduce(1, i, y, Reduce::Max) => "x.index_reduce(1, i, y, 'amax')";
    reductions(false), |x, i, y| x.index_reduce_without_self(1, i, y, Reduce::Max)
        => "x.index_reduce(1, i, y, 'amax', include_self=False)";
    reductions(true), |x, i, y| x.index_reduce(1, i, y, Reduce::Min) => "x.index_reduce(1, i, y, 'amin')";
    reductions(false), |x, i, y| x.index_reduce_without_self(1, i, y, Reduce::Min)
        => "x.index_reduce(1, i, y, 'amin', include_self=False)";
    reductions(true), |x, i, y| x.index_reduce(1, i, y, Reduce::Mean) => "x.index_reduce(1, i, y, 'mean')";
    reductions(false), |x, i, y| x.index_reduce_without_self(1, i, y, Reduce::Mean)
        => "x.index_reduce(1, i, y, 'mean', include_self=False)";
    reductions(true), |x, i, y| x.index_reduce(1, i, y, Reduce::Prod) => "x.index_reduce(1, i, y, 'prod')";
    reductions(false), |x, i, y| x.index_reduce_without_self(1, i, y, Reduce::Prod)
        => "x.index_reduce(1, i, y, 'prod', include_self=False)";
    [smooth([indices(5, &[2, 3])]), smooth([indices(5, &[])]), smooth([indices(5, &[0])])],
        |i| i.one_hot(5) => "F.one_hot(i, 5).float()";
    [smooth([indices(5, &[2, 7]), real(&[5, 3])]), smooth([indices(5, &[0]), real(&[5, 3])])],
        |i, table| i.embedding(table) => "F.embedding(i, table)";
}

/// Places that are sent no value, one and several, then ties, zeros and integers.
fn reductions(with_self: bool) -> Vec<Inputs> {
    let at = given(&[0_i64, 2, 0, 3, 3, 0, 3], &[7]);
    let tied = [
        0.0, 2.0, 0.0, 3.0, 3.0, -1.0, -2.0, 0.0, 0.0, 1.5, -1.0, 2.0, 1.5, -1.0,
    ];
    // PyTorch shares a gradient with a slice that ties although it takes no part.
    let own = if with_self { 0.0 } else { 0.25 };
    vec![
        smooth([real(&[2, 5, 3]), indices(4, &[7]), real(&[2, 7, 3])]),
        smooth([real(&[2, 3]), indices(3, &[0]), real(&[2, 0])]),
        edge([
            given(&[own, 1.0, own, 0.5, 4.0, 0.0, own, -3.0], &[2, 4]),
            at.clone(),
            given(&tied, &[2, 7]),
        ]),
        edge([indices(9, &[2, 4]) - 4, at, indices(9, &[2, 7]) - 5]),
    ]
}
