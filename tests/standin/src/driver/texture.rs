//! Textures over linear and pitched memory, and tensor maps.

use super::abi::{In, Out};
use super::space::{Agent, span};
use super::{Driver, Outcome};
use crate::Code;

/// `CUDA_RESOURCE_DESC`
#[repr(C)]
#[derive(Clone, Copy)]
pub(super) struct Resource {
    kind: u32,
    pub address: u64,
    format: [u32; 2],
    /// The bytes of linear memory; or the width, height and pitch.
    sizes: [u64; 3],
    rest: [u32; 23],
}

/// As on a card, the objects are small numbers, and one that was destroyed is given out again.
pub(super) fn create(d: &mut Driver, out: Out<u64>, of: In<Resource>, _: u64, _: u64) -> Outcome {
    let resource = of.at(0)?;
    let bytes = match (resource.kind, resource.sizes) {
        (2, [bytes, ..]) => bytes,
        (3, [_, height, pitch]) => height * pitch,
        _ => return Err(Code::NOT_SUPPORTED),
    };
    d.require(resource.address.is_multiple_of(512), "a texture at an unaligned address")?;
    let agent = Agent::Engine(d.current_device());
    let known = !d.memory.is_pageable(resource.address)
        && d.translate(span(resource.address, bytes), agent, false).is_ok();
    d.require(known, "a texture over memory that is not mapped")?;
    let object = (1..).find(|object| !d.textures.contains_key(object)).expect("one is free");
    d.textures.insert(object, resource);
    out.put(object)
}

pub(super) fn resource(d: &mut Driver, out: Out<Resource>, object: u64) -> Outcome {
    out.put(*d.textures.get(&object).ok_or(Code::INVALID_VALUE)?)
}

pub(super) fn destroy(d: &mut Driver, object: u64) -> Outcome {
    let known = d.textures.remove(&object).is_some();
    d.require(known, "cuTexObjectDestroy of no texture")
}

/// A map's first word is its address. The stand-in keeps nothing else of the shape.
pub(super) fn encode_map(d: &mut Driver, map: Out<[u64; 16]>, address: u64) -> Outcome {
    map.put([0; 16])?;
    point_map(d, map.cast(), address)
}

pub(super) fn point_map(d: &mut Driver, map: Out<u64>, address: u64) -> Outcome {
    d.require(address != 0 && address.is_multiple_of(16), "a tensor map of an unaligned address")?;
    map.put(address)
}
