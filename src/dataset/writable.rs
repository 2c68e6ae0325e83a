//! Datasets that a buffer writes.

use std::path::Path;

use super::{Dataset, Element, about};
use crate::{Error, ManagedBuffer, Manager, Result};

/// The most axes that NumPy reads.
const MAX_AXES: usize = 64;

impl Dataset {
    /// Makes a `.npy` file of zeros, in place of any other at `path`, and a buffer of its bytes that
    /// [writes it](Manager::create_file). [`cast`](ManagedBuffer::cast) gives the buffer a type.
    pub fn create(
        manager: &Manager,
        path: impl AsRef<Path>,
        element: Element,
        shape: &[usize],
    ) -> Result<ManagedBuffer<u8>> {
        let path = path.as_ref();
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npy")) {
            return Err(about(path, Error::invalid("a new dataset's name must end in .npy")));
        }
        let header = Self::npy_header(element, shape).map_err(|error| about(path, error))?;
        let bytes =
            shape.iter().try_fold(element.bytes(), |bytes, length| bytes.checked_mul(*length));
        let overflow =
            || about(path, Error::invalid(format!("the size of shape {shape:?} overflows")));
        manager.create_file(path, &header, bytes.ok_or_else(overflow)?)
    }

    /// What precedes the elements of a `.npy` file. For the command's results.
    #[doc(hidden)]
    pub fn npy_header(element: Element, shape: &[usize]) -> Result<Vec<u8>> {
        let untyped = || Error::invalid(format!(".npy has no {element}; store its bits as u16"));
        let code = element.numpy_code().ok_or_else(untyped)?;
        if shape.len() > MAX_AXES {
            return Err(Error::invalid(format!("an array has at most {MAX_AXES} axes")));
        }
        let shape = String::from_iter(shape.iter().map(|length| format!("{length},")));
        let text = format!("{{'descr': '<{code}', 'fortran_order': False, 'shape': ({shape})}}");
        // With the ten bytes before it and a newline, it fills a multiple of 64.
        let len = (text.len() + 11).next_multiple_of(64) - 10;
        let text = format!("{text:0$}\n", len - 1);
        Ok([b"\x93NUMPY\x01\x00", &(len as u16).to_le_bytes()[..], text.as_bytes()].concat())
    }

    /// Like [`map`](Self::map), but the buffer [updates the file](Manager::map_file_mut). That must
    /// be one file, and not `.npz`, whose checksums would no longer hold. Prefixes must be kept.
    pub fn map_mut(&self, manager: &Manager) -> Result<ManagedBuffer<u8>> {
        let refusal = match self.shards.as_slice() {
            [only] if only.path.extension().is_some_and(|own| own.eq_ignore_ascii_case("npz")) => {
                "an .npz file cannot be updated; save the array as .npy"
            }
            [only] => {
                return manager.map_file_mut(&only.path, self.offset(), self.bytes() as usize);
            }
            _ => "several shards cannot be updated as one table; open each by itself",
        };
        Err(about(&self.path, Error::invalid(refusal)))
    }
}

#[test]
fn a_created_file_opens_and_is_updated() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let manager = crate::Builder::new().backend(crate::Backend::Sim).budget(1 << 20).build()?;
    let path = folder.path().join("part_1.npy");
    Dataset::create(&manager, &path, Element::U8, &[2, 1, 2])?.copy_from_slice(&[1, 2, 3, 4])?;
    let table = Dataset::open(&path, None)?;
    assert_eq!((table.shape(), table.offset() % 64), (&[2, 1, 2][..], 0));
    table.map_mut(&manager)?.write(3..)?[0] = 9;
    assert_eq!(table.read_rows(0..2)?, [1.0, 2.0, 3.0, 9.0]);

    let refusal = |made: Result<ManagedBuffer<u8>>| made.unwrap_err().to_string();
    let create =
        |path: &Path, element, shape: &[usize]| Dataset::create(&manager, path, element, shape);
    assert!(refusal(create(&path, Element::Bf16, &[1])).contains("no bf16"));
    assert!(refusal(create(&path, Element::F32, &[usize::MAX])).contains("overflows"));
    assert!(
        refusal(create(&path.with_extension("fbin"), Element::U8, &[1])).contains("end in .npy")
    );
    create(&folder.path().join("part_2.npy"), Element::U8, &[2, 1, 2])?;
    assert!(
        refusal(Dataset::open(folder.path(), None)?.map_mut(&manager)).contains("several shards")
    );
    assert_eq!(table.read_rows(1..2)?, [3.0, 9.0]);
    Ok(())
}
