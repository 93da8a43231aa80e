//! What a product, a norm or a loss does for some of its rows.

use std::sync::Arc;

use smallvec::SmallVec;

use super::piece::{Cut, Piece, Tile};
use crate::{
    graph::{Primitive, ValueRef, Work},
    kernel::{CrossEntropy, Kernel, Matmul, Norm, Role},
    shape::Shape,
};

/// As [`Piece::of`], for these kernels too. The terms of a summed product each take the last as their
/// addend, in place of the work's own.
pub(super) fn piece(work: &Work, operand: usize, inner: usize, tile: &Tile) -> Option<Piece> {
    let Primitive::Kernel(kernel) = &work.primitive else {
        return Piece::of(work, operand, inner, tile);
    };
    let operands = SmallVec::<[_; 8]>::from_iter(work.inputs.iter().chain(&work.outputs).copied());
    if operands.iter().any(|operand| operand.meta.bytes() == 0) {
        return None;
    }
    let loss = |spec: &CrossEntropy| CrossEntropy {
        rows: tile.share(spec.rows),
        ..*spec
    };
    let norm = |spec: &Norm| Norm {
        rows: tile.share(spec.rows),
        ..*spec
    };
    let (rows, part) = match kernel {
        Kernel::ScatterAdd(_) => return Piece::of(work, operand, inner, tile),
        Kernel::Matmul(spec) => return product(spec, &operands, operand, inner, tile),
        Kernel::CrossEntropy(spec) => (spec.rows, Kernel::CrossEntropy(loss(spec))),
        Kernel::CrossEntropyGrad(spec) => (spec.rows, Kernel::CrossEntropyGrad(loss(spec))),
        Kernel::CrossEntropyWithGrad(spec) => (spec.rows, Kernel::CrossEntropyWithGrad(loss(spec))),
        Kernel::Norm(spec) => (spec.rows, Kernel::Norm(norm(spec))),
        &Kernel::NormGrad {
            norm: spec,
            addend,
            summed,
        } => (
            spec.rows,
            Kernel::NormGrad {
                norm: norm(&spec),
                addend,
                summed,
            },
        ),
        _ => return None,
    };
    let signature = kernel.signature();
    let ports = signature
        .inputs
        .iter()
        .chain(&signature.outputs)
        .enumerate();
    let cuts = ports.map(|(at, port)| match port.role {
        Role::Scale | Role::Bias | Role::ColumnSums if at < work.inputs.len() => Cut::Whole,
        Role::Scale | Role::Bias | Role::ColumnSums => Cut::Summed,
        _ => Cut::Rows(operands[at].meta.shape.numel() / tile.len),
    });
    let cuts = SmallVec::<[Cut; 8]>::from_iter(cuts);
    (rows.is_multiple_of(tile.len) && cuts[operand] == Cut::Rows(inner))
        .then(|| finish(part, &operands, &cuts, tile))
}

fn finish(kernel: Kernel, operands: &[ValueRef], cuts: &[Cut], tile: &Tile) -> Piece {
    let part = |(operand, cut): (&ValueRef, &Cut)| match *cut {
        Cut::Rows(inner) => (*cut, Shape::new(&[tile.range.len(), inner])),
        _ => (*cut, operand.meta.shape),
    };
    Piece {
        primitive: kernel.into(),
        operands: operands.iter().zip(cuts).map(part).collect(),
    }
}

/// It is cut across its matrices, along the left factor's rows, or along its sum.
fn product(
    spec: &Matmul,
    operands: &[ValueRef],
    operand: usize,
    inner: usize,
    tile: &Tile,
) -> Option<Piece> {
    let Matmul {
        batch, m, k, a, b, ..
    } = *spec;
    let (mut part, numel) = (*spec, |at: usize| operands[at].meta.shape.numel());
    let rows = |at: usize| Cut::Rows(numel(at) / tile.len);
    // If a factor's value is just so many stretches, and the view stays within each.
    let lies_in = |side: usize, count: usize, stride: usize| {
        let (factor, sizes) = spec.factors()[side];
        let line = if factor.transposed {
            sizes[1]
        } else {
            sizes[2]
        };
        let reach = if batch > 1 {
            factor.reach([1, sizes[1], sizes[2]])
        } else {
            factor.offset + line
        };
        (numel(side) == count * stride && reach <= stride).then(|| rows(side))
    };
    let (size, factors, result) = if batch > 1 {
        let each = |side, stride| {
            if stride == 0 {
                Some(Cut::Whole)
            } else {
                lies_in(side, batch, stride)
            }
        };
        (
            &mut part.batch,
            [each(0, a.batch_stride)?, each(1, b.batch_stride)?],
            None,
        )
    } else if !a.transposed {
        (&mut part.m, [lies_in(0, m, a.leading)?, Cut::Whole], None)
    } else if !b.transposed && !spec.bias {
        (
            &mut part.k,
            [lies_in(0, k, a.leading)?, lies_in(1, k, b.leading)?],
            Some(Cut::Summed),
        )
    } else {
        return None;
    };
    if spec.takes_fp8() || !size.is_multiple_of(tile.len) {
        return None;
    }
    *size = tile.share(*size);
    if part.batch == 1 {
        (part.a.batch_stride, part.b.batch_stride) = (0, 0);
    }
    let mut cuts = SmallVec::<[Cut; 5]>::from_slice(&factors);
    cuts.extend(spec.bias.then_some(Cut::Whole));
    let own = rows(operands.len() - 1);
    cuts.extend(spec.addend.then(|| result.map_or(own, |_| Cut::Whole)));
    cuts.push(result.unwrap_or(own));
    (cuts[operand] == Cut::Rows(inner))
        .then(|| finish(Kernel::Matmul(Arc::new(part)), operands, &cuts, tile))
}
