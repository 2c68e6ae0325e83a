//! Links the C interface as `libum.so` and `libum.a`.

use um_ffi as _;
