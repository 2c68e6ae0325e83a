//! Edge lists as SNAP publishes them: comments, perhaps a header, and then an edge a line.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytes;
use flate2::read::MultiGzDecoder;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use um::{Error, Result};

use super::graph::{Graph, too_many_vertices};
use super::kernels::UNSEEN;
use crate::output;

const MAX_LINE_BYTES: u64 = 64 << 10;

#[derive(Default)]
struct Lines {
    undirected: bool,
    /// The names of the first two columns.
    header: Option<[String; 2]>,
    /// How many fields the first edge has.
    width: Option<usize>,
    /// Vertices are numbered as they first appear.
    vertices: FxHashMap<u128, u32>,
    edges: Vec<[u32; 2]>,
}

fn fields(line: &str) -> impl Iterator<Item = &str> {
    let marks: &[char] = if line.contains([',', ';']) { &[',', ';'] } else { &[' ', '\t'] };
    let fields = line.split(marks).filter(move |field| marks[0] == ',' || !field.is_empty());
    fields.map(|field| field.trim().trim_matches('"'))
}

impl Lines {
    fn take(&mut self, line: &str) -> Result<(), String> {
        if line.starts_with("%%MatrixMarket") {
            return Err("this is Matrix Market; remove this line and the one with its sizes".into());
        }
        // A spreadsheet writes its errors as #N/A or #REF!, and those are no comments.
        let failed = fields(line).next().is_some_and(|f| f == "#N/A" || f.ends_with(['!', '?']));
        if let Some(comment) = line.trim_start_matches('"').strip_prefix(['#', '%'])
            && !failed
        {
            self.undirected |= comment.trim().to_lowercase().starts_with("undirected graph");
            return Ok(());
        }
        if fields(line).all(str::is_empty) {
            return Ok(());
        }
        let mut rest = fields(line);
        let (Some(from), Some(to)) = (rest.next(), rest.next()) else {
            return Err(format!("{:?} is not an edge; give two vertex numbers", start_of(line)));
        };
        let is_name = |field: &str| field.starts_with(char::is_alphabetic);
        if self.width.is_none() && is_name(from) && is_name(to) && self.header.is_none() {
            self.header = Some([from, to].map(start_of));
            return Ok(());
        }
        let width = 2 + rest.count();
        let usual = *self.width.get_or_insert(width);
        if width != usual {
            return Err(format!(
                "it has {width} fields, and the first edge has {usual}; give one edge a line"
            ));
        }
        let edge = [self.vertex(from)?, self.vertex(to)?];
        self.edges.push(edge);
        Ok(())
    }

    fn vertex(&mut self, field: &str) -> Result<u32, String> {
        let id = field.parse().map_err(|_| {
            format!("{:?} is not a vertex number; give a whole number from 0 up", start_of(field))
        })?;
        match u32::try_from(self.vertices.len()) {
            Ok(next) if next < UNSEEN => Ok(*self.vertices.entry(id).or_insert(next)),
            _ => Err(too_many_vertices().to_string()),
        }
    }

    /// How the file was understood, for people.
    fn reading(&self) -> String {
        let kind = if self.undirected { "undirected" } else { "directed" };
        let columns = match (&self.header, self.width) {
            (Some([from, to]), _) => format!(", from column {from:?} to column {to:?}"),
            (None, Some(width @ 3..)) => format!(", in the first two of {width} columns"),
            _ => String::new(),
        };
        format!("{} {kind} edges among {} vertices{columns}", self.edges.len(), self.vertices.len())
    }

    /// Renumbers the vertices in the order of their ids, which keeps the file's locality.
    fn into_graph(self) -> Graph {
        let Self { vertices, mut edges, undirected, .. } = self;
        let mut sorted = Vec::from_iter(vertices);
        sorted.par_sort_unstable();
        let mut ranks = vec![0; sorted.len()];
        sorted.iter().zip(0..).for_each(|(&(_, vertex), rank)| ranks[vertex as usize] = rank);
        edges.par_iter_mut().for_each(|edge| *edge = edge.map(|vertex| ranks[vertex as usize]));
        if undirected {
            let listed = edges.len();
            edges.extend_from_within(..);
            edges[listed..].iter_mut().for_each(|edge| edge.reverse());
        }
        Graph::listed(edges, sorted.into_iter().map(|(id, _)| id).collect())
    }
}

fn start_of(text: &str) -> String {
    text.chars().take(40).collect()
}

/// Reads a graph, and says on stderr how it understood the file.
pub fn read(path: &Path, undirected: bool) -> Result<Graph> {
    let name = path.display();
    let unreadable = |cause| Error::invalid(format!("cannot read {name}: {cause}"));
    let file = File::open(path).map_err(unreadable)?;
    let zipped = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gz"));
    let bytes: Box<dyn Read> =
        if zipped { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) };
    let mut text = BufReader::new(DecodeReaderBytes::new(bytes));

    let (mut lines, mut line) = (Lines { undirected, ..Lines::default() }, Vec::new());
    for number in 1u64.. {
        line.clear();
        let read = (&mut text).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        let taken = match read.map_err(unreadable)? as u64 {
            0 => break,
            MAX_LINE_BYTES => Err("it is 64 KiB long or more; give one edge a line".into()),
            _ => String::from_utf8_lossy(&line).split('\r').try_for_each(|l| lines.take(l.trim())),
        };
        taken.map_err(|why| Error::invalid(format!("{name}, line {number}: {why}")))?;
    }
    if lines.edges.is_empty() {
        return Err(Error::invalid(format!("{name} has no edges")));
    }
    output::note(&format!("um: {name}: {}\n", lines.reading()));
    Ok(lines.into_graph())
}
