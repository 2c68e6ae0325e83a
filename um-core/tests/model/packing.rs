//! The machine's codec. A packed page is a pattern of some length, which names a snapshot: the engine
//! must keep every byte of it, whether the length turns out short or longer than the page.

use std::collections::HashMap;

use um_core::Device;
use um_core::backend::PackStep;
use um_core::backend::packing::Piece;

use crate::machine::{Machine, PAGE};

#[derive(Default)]
pub struct Codec {
    /// The page that each pattern stands for, and the pattern's length.
    snapshots: Vec<(Vec<u8>, u64)>,
    pub sizes: HashMap<u64, u64>,
}

fn pattern(snapshot: usize) -> impl Iterator<Item = u8> {
    let name = (snapshot as u16).to_le_bytes();
    name.into_iter().chain((0..).map(move |at: usize| (at * 7 + snapshot) as u8))
}

fn places(pieces: &[Piece]) -> impl Iterator<Item = (um_core::Location, u64)> {
    pieces.iter().flat_map(|piece| (piece.span.start..piece.span.end).map(|at| (piece.at, at)))
}

impl Machine {
    pub fn run_packing(&mut self, step: PackStep) {
        let size =
            |ticket: u64| [20, 18, 9, 22, PAGE + 3, 20, 4, 26, 19, 31, 16][ticket as usize % 11];
        match step {
            PackStep::Sample { page, ticket } => {
                assert!(self.on_card(Device(0).into(), page.start));
                self.codec.sizes.insert(ticket, size(ticket));
            }
            PackStep::Pack { page, to, ticket } => {
                assert!(self.on_card(Device(0).into(), page.start));
                assert!(
                    to.len() <= um_pack::kernels::MAX_PIECES
                        && places(&to).count() as u64 > PAGE + 3
                );
                let plain =
                    (page.start..page.end).map(|at| *self.byte(Device(0).into(), at)).collect();
                let bytes = pattern(self.codec.snapshots.len()).take(size(ticket) as usize);
                places(&to)
                    .zip(bytes)
                    .for_each(|((at, address), byte)| *self.byte(at, address) = byte);
                self.codec.snapshots.push((plain, size(ticket)));
                self.codec.sizes.insert(ticket, size(ticket));
            }
            PackStep::Unpack { span, from, to } => {
                let packed: Vec<u8> =
                    places(&from).map(|(at, address)| *self.byte(at, address)).collect();
                let snapshot = usize::from(u16::from_le_bytes([packed[0], packed[1]]));
                let (plain, size) = self.codec.snapshots[snapshot].clone();
                assert!(
                    packed[..size as usize]
                        .iter()
                        .copied()
                        .eq(pattern(snapshot).take(size as usize))
                );
                self.on_card(to, span.start);
                (span.start..span.end)
                    .for_each(|at| *self.byte(to, at) = plain[(at % PAGE) as usize]);
            }
            PackStep::Move(pairs) => {
                for (from, to) in pairs {
                    assert_eq!(from.span.len(), to.span.len());
                    for (source, target) in places(&[from]).zip(places(&[to])) {
                        *self.byte(target.0, target.1) = *self.byte(source.0, source.1);
                    }
                }
            }
        }
    }
}
