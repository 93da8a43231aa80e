//! Conversion to and from `ndarray`'s arrays, with the `ndarray` feature.

use ndarray::{ArrayBase, ArrayD, Data, Dimension};

use crate::{dtype::Element, error::Result, tensor::Tensor};

/// Copies an array or a view, whatever its strides.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<&ArrayBase<S, D>> for Tensor {
    #[track_caller]
    fn from(array: &ArrayBase<S, D>) -> Tensor {
        match array.as_slice() {
            Some(elements) => Tensor::from_slice(elements, array.shape()),
            None => Tensor::from_vec(array.iter().copied().collect(), array.shape()),
        }
    }
}

/// Copies an array or a view, whatever its strides.
impl<T: Element, S: Data<Elem = T>, D: Dimension> From<ArrayBase<S, D>> for Tensor {
    #[track_caller]
    fn from(array: ArrayBase<S, D>) -> Tensor {
        Tensor::from(&array)
    }
}

impl Tensor {
    /// As [`Tensor::to_vec`], but keeping the shape. It needs the `ndarray` feature.
    ///
    /// ```
    /// use stepscope::prelude::*;
    ///
    /// let array = ndarray::array![[1.0_f32, 2.0], [3.0, 4.0]];
    /// let doubled = Tensor::from(array.t()) * 2.0;
    /// assert_eq!(doubled.to_ndarray::<f32>()?[[0, 1]], 6.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_ndarray<T: Element>(&self) -> Result<ArrayD<T>> {
        let array = ArrayD::from_shape_vec(self.shape(), self.to_vec()?);
        Ok(array.expect("a tensor's elements fill its shape"))
    }
}
