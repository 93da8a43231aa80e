//! Ops that rearrange elements.

macro_rules! methods {
    () => {
        /// The same elements in another shape, of which one size may be -1. Nothing is copied.
        #[must_use]
        #[track_caller]
        fn reshape(&self, shape: impl Dims) -> Self {
            let sizes = shape.list();
            op1(self, "reshape", |x| layout::reshape(x, &sizes))
        }

        /// All elements in one dimension.
        #[must_use]
        #[track_caller]
        fn flatten(&self) -> Self {
            op1(self, "flatten", |x| x.flat())
        }

        /// Joins `dim` and all later dimensions into one.
        #[must_use]
        #[track_caller]
        fn flatten_from(&self, dim: impl Dim) -> Self {
            op1(self, "flatten_from", |x| {
                layout::flatten_from(x, dim.signed())
            })
        }

        /// Drops `dim` if its size is 1.
        #[must_use]
        #[track_caller]
        fn squeeze(&self, dim: impl Dim) -> Self {
            op1(self, "squeeze", |x| layout::squeeze(x, dim.signed()))
        }

        /// Inserts a dimension of size 1.
        #[must_use]
        #[track_caller]
        fn unsqueeze(&self, dim: impl Dim) -> Self {
            op1(self, "unsqueeze", |x| layout::unsqueeze(x, dim.signed()))
        }

        /// Swaps two dimensions.
        #[must_use]
        #[track_caller]
        fn transpose(&self, a: impl Dim, b: impl Dim) -> Self {
            op1(self, "transpose", |x| {
                x.transpose(x.shape().dim(a.signed()), x.shape().dim(b.signed()))
            })
        }

        /// Swaps the last two dimensions, if there are two.
        #[must_use]
        #[track_caller]
        fn t(&self) -> Self {
            op1(self, "t", |x| {
                x.shape()
                    .len()
                    .checked_sub(2)
                    .map_or(x, |rows| x.transpose(rows, rows + 1))
            })
        }

        /// Puts the dimensions in this order.
        #[must_use]
        #[track_caller]
        fn permute(&self, order: impl Dims) -> Self {
            let order = order.list();
            op1(self, "permute", |x| {
                x.permute(&Vec::from_iter(order.iter().map(|dim| x.shape().dim(*dim))))
            })
        }

        /// Broadcasts to `shape`, in which -1 keeps a size.
        #[must_use]
        #[track_caller]
        fn expand(&self, shape: impl Dims) -> Self {
            let sizes = shape.list();
            op1(self, "expand", |x| layout::expand(x, &sizes))
        }

        /// Tiles this as often along each dimension as `counts` says.
        #[must_use]
        #[track_caller]
        fn repeat(&self, counts: impl AsRef<[usize]>) -> Self {
            let counts = counts.as_ref();
            op1(self, "repeat", |x| layout::repeat(x, counts))
        }

        /// Reverses the order along `dims`.
        #[must_use]
        #[track_caller]
        fn flip(&self, dims: impl Dims) -> Self {
            let dims = dims.list();
            op1(self, "flip", |x| {
                dims.iter().fold(x, |x, dim| x.flip(x.shape().dim(*dim)))
            })
        }

        /// The `len` elements from `start` along `dim`, in storage of their own.
        #[must_use]
        #[track_caller]
        fn narrow(&self, dim: impl Dim, start: usize, len: usize) -> Self {
            op1(self, "narrow", |x| {
                x.narrow(x.shape().dim(dim.signed()), start, len)
            })
        }

        /// The slice at `index` along `dim`, which goes.
        #[must_use]
        #[track_caller]
        fn select(&self, dim: impl Dim, index: impl Dim) -> Self {
            op1(self, "select", |x| {
                layout::select(x, dim.signed(), index.signed())
            })
        }

        /// Parts of `size` along `dim`; the last may be shorter.
        #[must_use]
        #[track_caller]
        fn split(&self, size: usize, dim: impl Dim) -> Vec<Self> {
            parts(self, "split", |x| layout::split(x, size, dim.signed()))
        }

        /// At most `chunks` equal parts along `dim`; the last may be shorter.
        #[must_use]
        #[track_caller]
        fn chunk(&self, chunks: usize, dim: impl Dim) -> Vec<Self> {
            parts(self, "chunk", |x| layout::chunk(x, chunks, dim.signed()))
        }

        /// Every slice along `dim`, which goes.
        #[must_use]
        #[track_caller]
        fn unbind(&self, dim: impl Dim) -> Vec<Self> {
            parts(self, "unbind", |x| {
                (0..x.shape()[x.shape().dim(dim.signed())])
                    .map(|index| layout::select(x, dim.signed(), index as i64))
                    .collect()
            })
        }

        /// Joins one or more values along `dim`: `Var::cat(&[a, b], -1)`.
        #[must_use]
        #[track_caller]
        fn cat(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
            join(parts, "cat", |x| {
                Expr::cat(x, x[0].shape().dim(dim.signed()))
            })
        }

        /// Joins one or more values of one shape along a new dimension.
        #[must_use]
        #[track_caller]
        fn stack(parts: &[impl Borrow<Self>], dim: impl Dim) -> Self {
            join(parts, "stack", |x| layout::stack(x, dim.signed()))
        }

        /// Zeroes each matrix above `diagonal`; 0 is the main one, and 1 the next above.
        #[must_use]
        #[track_caller]
        fn tril(&self, diagonal: i64) -> Self {
            op1(self, "tril", |x| layout::triangle(x, diagonal, true))
        }

        /// Zeroes each matrix below `diagonal`; 0 is the main one, and 1 the next above.
        #[must_use]
        #[track_caller]
        fn triu(&self, diagonal: i64) -> Self {
            op1(self, "triu", |x| layout::triangle(x, diagonal, false))
        }

        /// Parts of these sizes along `dim`, which they must fill.
        #[must_use]
        #[track_caller]
        fn split_sizes(&self, sizes: impl AsRef<[usize]>, dim: impl Dim) -> Vec<Self> {
            let sizes = sizes.as_ref();
            parts(self, "split_sizes", |x| {
                layout::split_sizes(x, sizes, dim.signed())
            })
        }

        /// Python's subscript: `x.i((.., 1..3, -1))` is `x[:, 1:3, -1]`, in storage of its own.
        #[must_use]
        #[track_caller]
        fn i(&self, subscript: impl Subscript) -> Self {
            let picks = subscript.picks();
            op1(self, "i", |x| subscript::slice(x, 0, &picks, 1))
        }

        /// [`Ops::i`] from `dim` on: `x.slice(-1, 2..)` is `x[..., 2:]`.
        #[must_use]
        #[track_caller]
        fn slice(&self, dim: impl Dim, subscript: impl Subscript) -> Self {
            self.slice_by(dim, subscript, 1)
        }

        /// [`Ops::slice`] of every `step`th element: `x.slice_by(-1, 1.., 2)` is `x[..., 1::2]`.
        #[must_use]
        #[track_caller]
        fn slice_by(&self, dim: impl Dim, subscript: impl Subscript, step: usize) -> Self {
            let picks = subscript.picks();
            op1(self, "slice", |x| {
                subscript::slice(x, dim.signed(), &picks, step)
            })
        }

        /// This with `part` written over it from `start` along `dim`: `x[start:start + len] = part`.
        #[must_use]
        #[track_caller]
        fn slice_scatter(&self, part: impl Operand<Self>, dim: impl Dim, start: usize) -> Self {
            op2(self, "slice_scatter", part.argument(), |x, part| {
                layout::overwrite(x, part, dim.signed(), start)
            })
        }

        /// Pads with `value`. `amounts` are before and after the last dimension, then the one before
        /// it, and so on. A negative amount crops.
        #[must_use]
        #[track_caller]
        fn pad(&self, amounts: impl Dims, value: impl Number) -> Self {
            let amounts = amounts.list();
            op1(self, "pad", |x| {
                let (x, margins) = pad::crop(x, &amounts);
                pad::constant(x, &margins, value.literal())
            })
        }

        /// [`Ops::pad`] with values taken from this one.
        #[must_use]
        #[track_caller]
        fn pad_with(&self, amounts: impl Dims, padding: Padding) -> Self {
            let amounts = amounts.list();
            op1(self, "pad", |x| {
                let (x, margins) = pad::crop(x, &amounts);
                pad::extend(x, &margins, padding)
            })
        }

        /// Moves the elements `shift` places along `dim`. Those that fall off one end enter at the other.
        #[must_use]
        #[track_caller]
        fn roll(&self, shift: impl Dim, dim: impl Dim) -> Self {
            op1(self, "roll", |x| {
                layout::roll(x, shift.signed(), dim.signed())
            })
        }

        /// Repeats each slice along `dim` this many times in a row.
        #[must_use]
        #[track_caller]
        fn repeat_interleave(&self, count: usize, dim: impl Dim) -> Self {
            op1(self, "repeat_interleave", |x| {
                layout::repeat_interleave(x, count, dim.signed())
            })
        }

        /// The main diagonal of the matrices in the last two dimensions.
        #[must_use]
        #[track_caller]
        fn diagonal(&self) -> Self {
            op1(self, "diagonal", layout::diagonal)
        }

        /// Square matrices with the last dimension on their diagonal, and zeros elsewhere.
        #[must_use]
        #[track_caller]
        fn diag_embed(&self) -> Self {
            op1(self, "diag_embed", layout::diag_embed)
        }
    };
}
pub(super) use methods;
