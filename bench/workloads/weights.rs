//! The weights of the large models, drawn on their device because the host would take far longer.

use stepscope::prelude::*;

pub struct Init {
    /// A zero on the device. Whatever is made like it is made there.
    zero: Tensor,
    dtype: DType,
}

impl Init {
    pub fn new(device: &Device, dtype: DType) -> Result<Self> {
        let zero = Tensor::scalar(0_f32).to(device)?;
        Ok(Init { zero, dtype })
    }

    pub fn in_f32(&self) -> Self {
        Init {
            zero: self.zero.clone(),
            dtype: DType::F32,
        }
    }

    pub fn normal(&self, shape: &[usize]) -> Param {
        Param::new((self.zero.expand(shape).randn_like() * 0.02).to_dtype(self.dtype))
    }

    pub fn full(&self, shape: &[usize], value: f32) -> Tensor {
        self.zero
            .expand(shape)
            .full_like(value)
            .to_dtype(self.dtype)
    }
}
