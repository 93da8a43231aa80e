//! NumPy's files, made here by hand. `peers` has NumPy itself write and read them.

use std::fs;

use stepscope::prelude::*;

use crate::{
    common::{alone, values},
    support::*,
};

on_both_devices!(every_type_comes_back);

fn every_type_comes_back(device: &Device) -> Result<()> {
    use DType::*;
    let folder = folder();
    let path = folder.path().join("array.npy");
    for dtype in [Bool, U8, I32, I64, Bf16, F32, F64] {
        for shape in [&[][..], &[1], &[0, 2], &[2, 3, 4]] {
            let saved = (Tensor::rand(shape) * 9.0).to_dtype(dtype).to(device)?;
            saved.save_npy(&path)?;
            let loaded = Tensor::load_npy(&path)?;
            assert_eq!(loaded.dtype(), if dtype == Bf16 { F32 } else { dtype });
            assert_eq!((loaded.shape(), values(&loaded)), (shape, values(&saved)));
        }
    }
    Ok(())
}

fn load(descr: &str, order: &str, shape: &str, data: &[u8]) -> Result<Tensor> {
    let text = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
    let length = (text.len() as u16).to_le_bytes();
    load_bytes(&[b"\x93NUMPY\x01\x00", &length[..], text.as_bytes(), data].concat())
}

fn load_bytes(file: &[u8]) -> Result<Tensor> {
    let folder = folder();
    fs::write(folder.path().join("array.npy"), file)?;
    Tensor::load_npy(folder.path().join("array.npy"))
}

#[test]
fn big_endian_columns_read_as_rows() -> Result<()> {
    let _alone = alone();
    let data = [0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 0xff, 0xfa];
    let tensor = load("'>i2'", "True", "(2, 3)", &data)?;
    assert_eq!(tensor.shape(), [2, 3]);
    assert_eq!(tensor.to_vec::<i32>()?, [1, 2, 3, 4, 5, -6]);
    Ok(())
}

#[test]
fn a_bad_file_says_why() {
    let _alone = alone();
    let refused = |outcome, words| assert_says(outcome, ErrorKind::BadData, &[words, "array.npy"]);
    refused(load("'<f4'", "False", "(3,)", &[0; 11]), "takes 12 bytes");
    refused(load("'<f4'", "False", "(1000000, 1000000)", &[]), "holds 0");
    refused(
        load("'<f4'", "False", "(99999999999, 99999999999)", &[]),
        "elements",
    );
    refused(load("'<f4'", "False", "(-1,)", &[]), "damaged");
    refused(load("'<f4'", "Maybe", "()", &[0; 4]), "damaged");
    refused(load("'|O'", "False", "(1,)", &[0; 8]), "not plain numbers");
    refused(load("[('x', '<f4')]", "False", "(1,)", &[0; 4]), "records");
    refused(
        load("'<u8'", "False", "(1,)", &[0xff; 8]),
        "does not fit i64",
    );
    refused(
        load_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"),
        "cut short",
    );
    refused(load_bytes(b"PK\x03\x04"), ".npz");
    refused(load_bytes(b"1,2,3\n"), "not an .npy");
}

#[test]
fn a_huge_or_nested_header_is_refused() {
    let _alone = alone();
    let refused = |descr: &str, shape: &str, words| {
        let outcome = load(descr, "False", shape, &[0; 4]);
        assert_says(outcome, ErrorKind::BadData, &[words, "array.npy"])
    };
    for [open, close] in [["[", "]"], ["(", ",)"], ["{", "}"]] {
        let nested = format!("{}1{}", open.repeat(2000), close.repeat(2000));
        refused(&nested, "(1,)", "header is damaged");
        refused("'<f4'", &nested, "header is damaged");
    }
    let ones = |count| format!("({})", "1,".repeat(count));
    refused("'<f4'", &ones(30_000), "passes 10000");
    refused("'<f4'", &ones(4000), "more than 8 dimensions");
    refused("'<f4'", "(0xffffffffff, 0xffffffffff)", "header is damaged");
    refused(
        "'<f4'",
        "(0, 99999999999, 99999999999)",
        "more than 1125899906842624 elements",
    );
    refused("'<f4'", "(0 1)", "header is damaged");
    refused("'<M8[ns]'", "(1,)", "not plain numbers");
}

#[test]
fn a_type_with_no_byte_order_is_the_machines_own() -> Result<()> {
    let _alone = alone();
    for descr in ["'=f4'", "'f4'"] {
        let tensor = load(descr, "False", "(1,)", &1.5_f32.to_le_bytes())?;
        assert_eq!(values(&tensor), [1.5]);
    }
    Ok(())
}

#[test]
fn sizes_from_python_2_are_read() -> Result<()> {
    let _alone = alone();
    let tensor = load("'|u1'", "False", "(1L, 2L)", &[7, 8])?;
    assert_eq!(
        (tensor.shape(), values(&tensor)),
        (&[1, 2][..], vec![7.0, 8.0])
    );
    Ok(())
}

#[test]
fn the_first_of_two_arrays_in_a_row_is_read() -> Result<()> {
    let (_alone, folder) = (alone(), folder());
    let (path, mut both) = (folder.path().join("array.npy"), Vec::new());
    for tensor in [Tensor::ones([2]), Tensor::zeros([3])] {
        tensor.save_npy(&path)?;
        both.extend(fs::read(&path)?);
    }
    assert_eq!(values(&load_bytes(&both)?), [1.0; 2]);
    Ok(())
}
