//! Frozen weights in few bits.

/// How [`Module::quantize`](trait.Module.html#method.quantize) stores a weight. Each run of 64 elements has an
/// f32 scale, its largest magnitude.
///
#[doc = include_str!("../../docs/quantization.md")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quantization {
    /// The nearest of QLoRA's 16 values, as in bitsandbytes: 4.5 bits an element.
    Nf4,
    /// The nearest of 255 evenly spaced values: 8.5 bits an element.
    Int8,
}

/// The quantiles of a normal distribution that four bits stand for.
pub const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// Bytes give `len` floats, each its code's value times its run's scale, in f32. The codes of all
/// runs come first, and then their scales. An NF4 byte has the earlier element in its high half. An
/// int8 code `c` stands for `(c - 128) / 127`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Packed {
    pub format: Quantization,
    pub len: usize,
}

impl Packed {
    pub const RUN: usize = 64;

    pub fn runs(&self) -> usize {
        self.len.div_ceil(Packed::RUN)
    }

    /// Of one run's codes.
    pub fn run_bytes(&self) -> usize {
        match self.format {
            Quantization::Nf4 => Packed::RUN / 2,
            Quantization::Int8 => Packed::RUN,
        }
    }

    pub fn code_bytes(&self) -> usize {
        self.runs() * self.run_bytes()
    }

    pub fn bytes(&self) -> usize {
        self.code_bytes() + self.runs() * size_of::<f32>()
    }
}
