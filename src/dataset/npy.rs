//! The header of NumPy's `.npy` files, versions 1 to 3.
//!
//! The header is a Python dictionary. Only the flat form that describes a plain array is read, in
//! one pass: a general parser of Python literals recurses as deep as a damaged file tells it to.

use std::io::Read;

use super::Element;
use super::header::{Layout, take, take_number};
use crate::{Error, Result};

const MAX_HEADER_BYTES: u64 = 1 << 16;
const TYPES: &str =
    "save it as bools, integers, or float or complex numbers of up to 64 bits a part";

/// The header, and where the elements start.
fn read_header(file: &mut dyn Read) -> Result<(Header, u64)> {
    let magic = take(file, 6)?;
    if magic.starts_with(b"PK") {
        return Err(Error::invalid("this is an .npz archive; end its name in .npz"));
    } else if magic != b"\x93NUMPY" {
        return Err(Error::invalid("this is not a .npy file; write it with numpy.save"));
    }
    let length_bytes = match take(file, 2)?[0] {
        1 => 2,
        2 | 3 => 4,
        other => return Err(Error::invalid(format!(".npy version {other} is not 1, 2 or 3"))),
    };
    let length = take_number(file, length_bytes)?;
    if length > MAX_HEADER_BYTES {
        let message = format!("the header has {length} bytes; the limit is {MAX_HEADER_BYTES}");
        return Err(Error::invalid(message));
    }
    let text = take(file, length)?;
    let text = String::from_utf8_lossy(&text);
    let header = Header::parse(&text).ok_or_else(|| {
        Error::invalid("the header is damaged: it must give descr, fortran_order and shape")
    })?;

    Ok((header, 8 + length_bytes + length))
}

/// The shape and the type, whether or not they can be used.
pub(super) fn summary(file: &mut dyn Read) -> Result<(Vec<u64>, String)> {
    read_header(file).map(|(header, _)| (header.shape, header.descr))
}

pub(super) fn parse(file: &mut dyn Read) -> Result<Layout> {
    let (Header { descr, fortran_order, shape }, offset) = read_header(file)?;
    let layout = Layout::dense(element(&descr)?, shape, offset);
    let long_axes = layout.shape.iter().filter(|&&length| length > 1).count();
    if fortran_order && long_axes > 1 && layout.bytes() > 0 {
        return Err(Error::invalid(
            "the array is in Fortran order, so its rows are not contiguous; \
             save numpy.ascontiguousarray(array) instead",
        ));
    }
    Ok(layout)
}

fn element(descr: &str) -> Result<Element> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    let element = Element::of_numpy(code).ok_or_else(|| {
        Error::invalid(match code {
            "[" => format!("structured types are not supported; {TYPES}"),
            "O" => format!("it holds Python objects, as ragged rows do; {TYPES}"),
            _ => format!("the type {descr:?} is not supported; {TYPES}"),
        })
    })?;
    if descr.starts_with('>') && element.bytes() > 1 {
        let little = descr.replace('>', "<");
        let message = format!("the array is big-endian; save array.astype('{little}') instead");
        return Err(Error::invalid(message));
    }
    Ok(element)
}

struct Header {
    descr: String,
    fortran_order: bool,
    shape: Vec<u64>,
}

impl Header {
    fn parse(text: &str) -> Option<Self> {
        let mut text = Cursor(text);
        let (mut descr, mut fortran_order, mut shape) = (None, None, None);
        text.eat("{").then_some(())?;
        while !text.eat("}") {
            let key = text.string()?;
            text.eat(":").then_some(())?;
            match key {
                // A list of fields. It is refused by type, so the rest does not matter.
                "descr" if text.eat("[") => {
                    return Some(Self {
                        descr: "[".into(),
                        fortran_order: false,
                        shape: Vec::new(),
                    });
                }
                "descr" => descr = Some(text.string()?),
                "fortran_order" if text.eat("True") => fortran_order = Some(true),
                "fortran_order" if text.eat("False") => fortran_order = Some(false),
                "shape" => shape = Some(text.tuple()?),
                _ => return None,
            }
            text.eat(",");
        }
        Some(Self { descr: descr?.into(), fortran_order: fortran_order?, shape: shape? })
    }
}

struct Cursor<'a>(&'a str);

impl<'a> Cursor<'a> {
    fn eat(&mut self, token: &str) -> bool {
        self.0.trim_start().strip_prefix(token).map(|rest| self.0 = rest).is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (before, rest) = self.0.split_once(end)?;
        self.0 = rest;
        Some(before)
    }

    fn string(&mut self) -> Option<&'a str> {
        let quote = ["'", "\""].into_iter().find(|quote| self.eat(quote))?;
        self.until(quote)
    }

    fn tuple(&mut self) -> Option<Vec<u64>> {
        self.eat("(").then_some(())?;
        // Python 2 wrote long integers with an L.
        let numbers = self.until(")")?.trim().split_terminator(',');
        numbers.map(|number| number.trim().trim_end_matches('L').parse().ok()).collect()
    }
}
