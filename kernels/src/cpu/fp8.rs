//! fp8 by its definition, for the fake device and to check a GPU against. The entry points ask what
//! `Cpu::run` does.

use super::span::Span;
use crate::{
    dtype::{DType, bf16},
    kernel::{Arg, Call, Fp8, Matmul, Quantize, Role, Rounding},
};

fn decode(format: Fp8, bits: u8) -> f32 {
    let (fraction_bits, bias) = if format == Fp8::E4m3 { (3, 7) } else { (2, 15) };
    let (exponent, fraction) = (
        i32::from((bits & 0x7f) >> fraction_bits),
        bits % (1 << fraction_bits),
    );
    let leading = if exponent > 0 { 1 << fraction_bits } else { 0 };
    let size = f32::from(leading + fraction) * 2_f32.powi(exponent.max(1) - bias - fraction_bits);
    let size = if size > format.largest() {
        f32::NAN
    } else {
        size
    };
    if bits > 0x7f { -size } else { size }
}

/// To the nearest finite value, and of two the even.
fn encode(sizes: &[f32], x: f32) -> u8 {
    if x.is_nan() {
        return 0x7f;
    }
    let above = sizes
        .partition_point(|size| *size < x.abs())
        .clamp(1, sizes.len() - 1);
    let middle = sizes[above - 1].midpoint(sizes[above]);
    let is_lower = x.abs() < middle || x.abs() == middle && above % 2 == 1;
    (above - usize::from(is_lower)) as u8 | u8::from(x.is_sign_negative()) << 7
}

pub(super) unsafe fn quantize(spec: &Quantize, call: &Call) {
    // SAFETY: nothing writes the inputs.
    let [x, largest] =
        [0, 1].map(|input| unsafe { Span::<bf16>::whole(&call.inputs[input]).all() });
    let largest = f32::from(largest[0]);
    let scale = if largest < Quantize::TINY {
        Quantize::TINY
    } else {
        largest
    } / spec.format.largest();
    let sizes = Vec::from_iter(
        (0..128)
            .map(|bits| decode(spec.format, bits))
            .filter(|size| !size.is_nan()),
    );
    for form in 0..2 {
        let Some(out) = call.output(Role::Nth(form)).map(Span::<u8>::whole) else {
            continue;
        };
        // SAFETY: the output is this call's.
        let out = unsafe { out.write(0, out.len()) };
        out.fill(0);
        for (line, place) in (0..spec.lines * spec.len).map(|at| (at / spec.len, at % spec.len)) {
            let to = [
                line * Quantize::padded(spec.len) + place,
                place * Quantize::padded(spec.lines) + line,
            ];
            let value = f32::from(x[spec.offset + line * spec.leading + place]);
            out[to[form]] = encode(&sizes, value * scale.recip());
        }
        out[spec.bytes()[form] - Quantize::SCALE_BYTES..][..4]
            .copy_from_slice(&scale.to_ne_bytes());
    }
}

pub(super) unsafe fn multiply(spec: &Matmul, call: &Call) {
    let Rounding::Fp8(formats) = spec.rounding else {
        unreachable!("its factors are bytes")
    };
    let [a, b] = [0, 1].map(|side| {
        // SAFETY: nothing writes the factors.
        let bytes = unsafe { Span::<u8>::whole(&call.inputs[side]).all() };
        let (elements, scale) = bytes.split_at(bytes.len() - Quantize::SCALE_BYTES);
        let scale: f32 = bytemuck::pod_read_unaligned(&scale[..4]);
        Vec::from_iter(
            elements
                .iter()
                .map(|bits| decode(formats[side], *bits) * scale),
        )
    });
    // SAFETY: each place lies in its operand, and an addend's is read before it is overwritten.
    unsafe {
        let read = |arg: &Arg, at| match arg.dtype {
            DType::Bf16 => Span::<bf16>::whole(arg).read(at, 1)[0].into(),
            _ => Span::<f32>::whole(arg).read(at, 1)[0],
        };
        let (out, bias, addend) = (
            &call.outputs[0],
            call.input(Role::Bias),
            call.input(Role::Addend),
        );
        for at in 0..spec.m * spec.n {
            let pairs = a[at / spec.n * spec.k..]
                .iter()
                .zip(&b[at % spec.n * spec.k..][..spec.k]);
            let sum = pairs.map(|(a, b)| a * b).sum::<f32>()
                + bias.map_or(0.0, |bias| read(bias, at % spec.n))
                + addend.map_or(0.0, |addend| read(addend, at));
            match out.dtype {
                DType::Bf16 => Span::whole(out).write(at, 1)[0] = bf16::from_f32(sum),
                _ => Span::whole(out).write(at, 1)[0] = sum,
            }
        }
    }
}

#[test]
fn the_formats_have_their_published_values() {
    let [least, one, most] = [1, 0x38, 0x7e].map(|bits| decode(Fp8::E4m3, bits));
    assert_eq!([least, one, most], [2_f32.powi(-9), 1.0, 448.0]);
    let [least, one, most] = [1, 0x3c, 0xfb].map(|bits| decode(Fp8::E5m2, bits));
    assert_eq!([least, one, most], [2_f32.powi(-16), 1.0, -57344.0]);
}
