use super::*;
use crate::{
    kernel::{Axis, Lookup, Window},
    shape::MAX_RANK,
};

/// A random permuted, stepped and reversed window of `whole`, and the positions that it names.
fn window(random: &mut Random, whole: &Shape) -> (Window, Vec<usize>) {
    let mut dims: Vec<(usize, isize)> = whole.iter().copied().zip(whole.strides()).collect();
    let mut offset = 0;
    for (size, stride) in dims.iter_mut().filter(|(size, _)| *size > 0) {
        match random.below(5) {
            0 => (offset, *stride) = (offset + (*size as isize - 1) * *stride, -*stride),
            1 => (*size, *stride) = (size.div_ceil(2), 2 * *stride),
            2 => (offset, *size) = (offset + *stride * (*size / 3) as isize, *size - *size / 3),
            _ => {}
        }
    }
    if !dims.is_empty() {
        let (a, b) = (random.below(dims.len()), random.below(dims.len()));
        dims.swap(a, b);
    }
    let (mut positions, mut strides) = (vec![offset], [0; MAX_RANK]);
    for (dim, &(size, stride)) in dims.iter().enumerate() {
        strides[dim] = stride;
        let along = |&start: &isize| (0..size as isize).map(move |i| start + i * stride);
        positions = positions.iter().flat_map(along).collect();
    }
    let shape = dims.iter().map(|dim| dim.0).collect();
    let window = Window::with_strides(shape, offset as usize, strides);
    (
        window,
        positions.into_iter().map(|at| at as usize).collect(),
    )
}

#[test]
fn windows_are_read_and_written() {
    let mut random = Random(3);
    for case in 0..600 {
        let dtype = [DType::U8, DType::Bf16, DType::F32, DType::F64, DType::I32][case % 5];
        let shape: Shape = match case % 29 {
            0 => Shape::new(&[5, 211, 130]),
            _ => (0..random.below(5)).map(|_| random.below(12)).collect(),
        };
        let (window, positions) = window(&mut random, &shape);
        let (base, part) = (
            random.value(dtype, &shape),
            random.value(dtype, &window.shape),
        );
        let (numbers, window) = (base.numbers(), std::sync::Arc::new(window));

        let got = perform(
            Primitive::Slice(window.clone()),
            &[&base],
            Out::New(dtype, &window.shape),
        );
        let expected: Vec<f64> = positions.iter().map(|&at| numbers[at]).collect();
        assert_eq!(got.0.numbers(), expected, "{window:?}");

        for add in [false, dtype.is_float()] {
            let mut expected = numbers.clone();
            for (&at, x) in positions.iter().zip(part.numbers()) {
                expected[at] = if add { expected[at] + x } else { x };
            }
            let paste = Primitive::Paste {
                window: window.clone(),
                add,
            };
            assert_close(
                &perform(paste.clone(), &[&base, &part], Out::Over(0)).0,
                &expected,
                0.0,
                paste,
            );
        }
    }
}

#[test]
fn lookups_skip_bad_indices_and_report_the_first() {
    use DType::*;
    let mut random = Random(4);
    let sizes = [
        [1, 5, 1, 9],
        [3, 7, 5, 4],
        [1, 50, 130, 900],
        [40, 9, 33, 60],
        [2, 3, 0, 2],
        [2, 3, 4, 0],
        [0, 3, 4, 2],
        [2, 0, 3, 2],
    ];
    for (case, [outer, len, inner, picks]) in
        sizes.into_iter().flat_map(|sizes| [sizes; 16]).enumerate()
    {
        let (per_element, spoiled) = (case & 1 != 0, case & 2 != 0);
        let [dtype, part_type] = [[F32, F32], [F64, F64], [I64, I64], [F32, Bf16]][case / 4 % 4];
        let at = Lookup {
            axis: Axis { outer, len, inner },
            picks,
            per_element,
        };
        let count = if per_element {
            outer * picks * inner
        } else {
            picks
        };
        let mut indices = random.indices(count, len.max(1));
        if spoiled && count > 1 {
            indices.elements()[count / 2] = len as i64;
            indices.elements()[count - 1] = i64::MIN;
        }
        let list = indices.elements::<i64>().to_vec();
        let valid = |index: i64| (0..len as i64).contains(&index);
        let fault = list.iter().find(|&&index| !valid(index));
        let fault = fault.map(|&index| bad_index(index, len as u64));
        let source = |i: usize| {
            let index = list[if per_element { i } else { i / inner % picks }];
            valid(index).then(|| (i / (picks * inner) * len + index as usize) * inner + i % inner)
        };
        let (base, shape) = (
            random.value(dtype, &[outer, len, inner]),
            [outer, picks, inner],
        );
        let (part, mut numbers) = (random.value(part_type, &shape), base.numbers());

        let (picked, found) = perform(
            Primitive::Gather(at),
            &[&base, &indices],
            Out::New(dtype, &shape),
        );
        for (i, element) in picked.numbers().into_iter().enumerate() {
            assert!(source(i).is_none_or(|at| numbers[at] == element), "{at:?}");
        }
        assert_eq!(found, fault.filter(|_| part.shape.numel() > 0), "{at:?}");

        let got = run_faulting(
            &Kernel::ScatterAdd(at),
            &[&base, &indices, &part],
            &[Out::Over(0)],
        );
        for (i, x) in part.numbers().into_iter().enumerate() {
            source(i).into_iter().for_each(|at| numbers[at] += x);
        }
        assert_close(&got.0[0], &numbers, 4.0, at);
        assert_eq!(got.1, fault);
    }
}
