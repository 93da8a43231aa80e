// An image as a matrix: a row for each pixel of some walks, and a term for each tap and channel.
//
// Coordinates wrap, so one comparison tells whether they lie in the image.

struct Walk {
    Divisor<i32> rows, taps;
    u32 start, stride, dilation, sources;
    u32 results, first_row, row_step;
    // Among all the taps of a filter.
    u32 tap_step;
};

// Where a pixel's first tap reads. Its item is past the batch if there is no such pixel.
struct alignas(16) Place {
    u32 at[3], item;
};

// How far a tap reads from the first. Its channel is NONE if there is no such term.
struct alignas(16) Term {
    static constexpr u32 NONE = ~0u;
    u32 by[3], channel;
};

struct Problem {
    Walk walks[3];
    // The channels of a group in the image, and in the other image.
    Divisor<i32> depth;
    u32 batch, pixels, terms, groups, width;
    u32 first_tap;
    // The weights of one filter.
    u32 filter;
    // The pixels that one block sums for a weight's gradient.
    u32 piece;

    INLINE Place place(i32 pixel) const {
        Place place;
        UNROLL for (int dim = 2; dim >= 0; dim--) {
            place.at[dim] = walks[dim].start + u32(walks[dim].rows.divide(pixel)) * walks[dim].stride;
        }
        place.item = pixel;
        return place;
    }

    // Also gives its tap's place in a filter.
    INLINE Term term(i32 number, u32& tap) const {
        bool exists = number < terms;
        Term term;
        u32 channel = depth.divide(number);
        term.channel = exists ? channel : Term::NONE;
        tap = first_tap;
        UNROLL for (int dim = 2; dim >= 0; dim--) {
            u32 own = walks[dim].taps.divide(number);
            term.by[dim] = own * walks[dim].dilation;
            tap += own * walks[dim].tap_step;
        }
        return term;
    }

    // `image` starts at a group's first channel. Null where there is nothing.
    template <class T> INLINE const T* find(const T* image, Place place, Term term) const {
        bool exists = place.item < batch && term.channel != Term::NONE;
        u32 pixel = place.item;
        UNROLL for (int dim = 0; dim < 3; dim++) {
            u32 at = place.at[dim] + term.by[dim];
            exists &= at < walks[dim].sources;
            pixel = pixel * walks[dim].sources + at;
        }
        return exists ? image + u64(pixel) * (groups * depth.size) + term.channel : nullptr;
    }

    // The position of a pixel's first channel in the result.
    INLINE u64 result(i32 pixel) const {
        u32 place = 0, inner = 1;
        UNROLL for (int dim = 2; dim >= 0; dim--) {
            place += inner * (walks[dim].first_row + walks[dim].rows.divide(pixel) * walks[dim].row_step);
            inner *= walks[dim].results;
        }
        return u64(place + pixel * inner) * (groups * width);
    }
};
