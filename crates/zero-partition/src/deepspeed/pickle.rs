//! Python's binary pickles, read as data.
//!
//! A pickle is a program that builds objects by calling functions. Here a call is only recorded, with its
//! arguments, so nothing runs. The crates that read pickles either lose the order of a dictionary, on which
//! DeepSpeed's layout rests, or copy an object for each reference to it, which lets a small file fill any memory.
//! Here objects refer to one another by index, and each instruction makes at most one.

use std::collections::HashMap;

use serde_json::Value;

/// Enough for 50,000 tensors. It bounds the memory at about 300 MiB.
const MOST_INSTRUCTIONS: usize = 1 << 22;
/// Limits on what [`Object::to_json`] expands, which may refer to itself. The size counts values and letters.
const MOST_JSON_DEPTH: usize = 32;
const MOST_JSON_SIZE: usize = 1 << 20;

type Id = u32;
type Outcome<T> = Result<T, &'static str>;

#[derive(Debug)]
enum Node {
    None,
    Bool(bool),
    Int(i64),
    Float(f64),
    Text(String),
    /// Bytes, or an integer of over 64 bits.
    Opaque,
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    /// What a class or a function would return, with the `items` and the `state` that it is then given.
    Call {
        callee: Id,
        arguments: Id,
        items: Vec<Id>,
        state: Option<Id>,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
}

#[derive(Debug)]
pub(super) struct Pickle {
    nodes: Vec<Node>,
    root: Id,
}

impl Pickle {
    pub(super) fn parse(bytes: &[u8]) -> Outcome<Self> {
        let mut machine = Machine { rest: bytes, ..Machine::default() };
        for _ in 0..MOST_INSTRUCTIONS {
            match machine.bytes()? {
                [b'.'] => return Ok(Self { root: machine.pop()?, nodes: machine.nodes }),
                [code] => machine.run(code)?,
            }
        }
        Err("has more objects than any checkpoint")
    }

    pub(super) fn root(&self) -> Object<'_> {
        Object { nodes: &self.nodes, id: self.root }
    }
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    nodes: Vec<Node>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

const GARBLED: &str = "is garbled";

impl<'a> Machine<'a> {
    /// One instruction. The comments are the names in Python's `pickletools`.
    fn run(&mut self, code: u8) -> Outcome<()> {
        let text = |bytes: &[u8]| Node::Text(String::from_utf8_lossy(bytes).into_owned());
        let node = match code {
            0x80 => return self.bytes::<1>().map(drop), // PROTO
            0x95 => return self.bytes::<8>().map(drop), // FRAME
            b'0' => return self.pop().map(drop),        // POP
            b'1' => return self.pop_marked().map(drop), // POP_MARK
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'q' | b'r' | 0x94 => {
                // BINPUT, LONG_BINPUT, MEMOIZE
                let key =
                    if code == 0x94 { self.memo.len() } else { self.size(if code == b'q' { 1 } else { 4 })? };
                self.memo.insert(key, *self.stack.last().ok_or(GARBLED)?);
                return Ok(());
            }
            b'h' | b'j' => {
                let key = self.size(if code == b'h' { 1 } else { 4 })?; // BINGET, LONG_BINGET
                self.stack.push(*self.memo.get(&key).ok_or(GARBLED)?);
                return Ok(());
            }
            b'a' => return self.pop_last(1).and_then(|items| self.extend(items)), // APPEND
            b's' => return self.pop_last(2).and_then(|items| self.extend(items)), // SETITEM
            // APPENDS, SETITEMS, ADDITEMS
            b'e' | b'u' | 0x90 => return self.pop_marked().and_then(|items| self.extend(items)),
            b'b' => {
                let given = self.pop()?; // BUILD
                let Node::Call { state, .. } = self.top()? else { return Err(GARBLED) };
                *state = Some(given);
                return Ok(());
            }

            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(code == 0x88),
            b'K' => Node::Int(self.size(1)? as i64), // BININT1
            b'M' => Node::Int(self.size(2)? as i64), // BININT2
            b'J' => long(self.take(4)?),             // BININT
            0x8a => long(self.sized(1)?),            // LONG1
            0x8b => long(self.sized(4)?),            // LONG4
            b'G' => Node::Float(f64::from_be_bytes(self.bytes()?)),
            0x8c | b'U' => text(self.sized(1)?), // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.sized(4)?), // BINUNICODE, BINSTRING
            b'C' => self.sized(1).map(|_| Node::Opaque)?, // SHORT_BINBYTES
            b'B' => self.sized(4).map(|_| Node::Opaque)?, // BINBYTES
            0x96 => self.sized(8).map(|_| Node::Opaque)?, // BYTEARRAY8
            b')' | b']' | 0x8f => Node::List(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST, EMPTY_SET
            0x85..=0x87 => Node::List(self.pop_last(usize::from(code - 0x84))?), // TUPLE1 to TUPLE3
            b't' | 0x91 => Node::List(self.pop_marked()?), // TUPLE, FROZENSET
            b'}' => Node::Dict(Vec::new()),
            b'c' => Node::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                match self.pop_last(2)?.iter().map(|&id| &self.nodes[id as usize]).collect::<Vec<_>>()[..] {
                    // STACK_GLOBAL. Long names are cut, since many may be made of one text.
                    [Node::Text(module), Node::Text(name)] => {
                        Node::Global(format!("{module:.24}.{name:.24}"))
                    }
                    _ => return Err(GARBLED),
                }
            }
            b'R' | 0x81 | 0x92 => {
                let parts = self.pop_last(if code == 0x92 { 3 } else { 2 })?; // REDUCE, NEWOBJ, NEWOBJ_EX
                Node::Call { callee: parts[0], arguments: parts[1], items: Vec::new(), state: None }
            }
            b'Q' => Node::Persistent(self.pop()?), // BINPERSID
            _ => return Err("has an instruction that `torch.save` does not write"),
        };
        self.stack.push(self.nodes.len() as Id);
        self.nodes.push(node);
        Ok(())
    }

    fn take(&mut self, len: usize) -> Outcome<&'a [u8]> {
        self.rest.split_off(..len).ok_or("ends too soon")
    }

    fn bytes<const N: usize>(&mut self) -> Outcome<[u8; N]> {
        self.take(N)?.try_into().or(Err(GARBLED))
    }

    /// An unsigned number of `width` bytes.
    fn size(&mut self, width: usize) -> Outcome<usize> {
        Ok(self.take(width)?.iter().rfold(0, |size, &byte| size << 8 | usize::from(byte)))
    }

    /// The bytes that follow their count.
    fn sized(&mut self, width: usize) -> Outcome<&'a [u8]> {
        self.size(width).and_then(|len| self.take(len))
    }

    fn line(&mut self) -> Outcome<&'a str> {
        let len = self.rest.iter().position(|&byte| byte == b'\n').ok_or(GARBLED)?;
        str::from_utf8(&self.take(len + 1)?[..len]).or(Err(GARBLED))
    }

    fn pop(&mut self) -> Outcome<Id> {
        self.stack.pop().ok_or(GARBLED)
    }

    fn pop_last(&mut self, count: usize) -> Outcome<Vec<Id>> {
        Ok(self.stack.drain(self.stack.len().checked_sub(count).ok_or(GARBLED)?..).collect())
    }

    fn pop_marked(&mut self) -> Outcome<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or(GARBLED)?)
    }

    fn top(&mut self) -> Outcome<&mut Node> {
        Ok(&mut self.nodes[*self.stack.last().ok_or(GARBLED)? as usize])
    }

    fn extend(&mut self, added: Vec<Id>) -> Outcome<()> {
        let (Node::List(items) | Node::Dict(items) | Node::Call { items, .. }) = self.top()? else {
            return Err(GARBLED);
        };
        items.extend(added);
        Ok(())
    }
}

/// An integer in little-endian two's complement.
fn long(bytes: &[u8]) -> Node {
    let sign = -i64::from(bytes.last().is_some_and(|&byte| byte >= 0x80));
    match bytes.len() {
        ..=8 => Node::Int(bytes.iter().rfold(sign, |value, &byte| value << 8 | i64::from(byte))),
        _ => Node::Opaque,
    }
}

/// One of a pickle's objects. Asking it for what it is not gives `None`, or no items.
#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    nodes: &'a [Node],
    id: Id,
}

impl<'a> Object<'a> {
    fn node(self) -> &'a Node {
        &self.nodes[self.id as usize]
    }

    fn at(self, id: Id) -> Self {
        Self { id, ..self }
    }

    pub(super) fn int(self) -> Option<i64> {
        if let Node::Int(value) = self.node() { Some(*value) } else { None }
    }

    pub(super) fn count<T: TryFrom<i64>>(self) -> Option<T> {
        self.int().filter(|value| *value >= 0)?.try_into().ok()
    }

    pub(super) fn number(self) -> Option<f64> {
        if let Node::Float(value) = self.node() { Some(*value) } else { self.int().map(|value| value as f64) }
    }

    /// Text, or the name of a class or a function.
    pub(super) fn text(self) -> Option<&'a str> {
        if let Node::Text(text) | Node::Global(text) = self.node() { Some(text) } else { None }
    }

    /// What is called, and its arguments.
    pub(super) fn call(self) -> Option<(&'a str, Self)> {
        let &Node::Call { callee, arguments, .. } = self.node() else { return None };
        Some((self.at(callee).text()?, self.at(arguments)))
    }

    /// The value in a wrapper such as `torch.Size`, or an enum's value or name. Any other object is itself.
    pub(super) fn unwrapped(self) -> Self {
        self.call().and_then(|(_, arguments)| arguments.items().next_back()).unwrap_or(self)
    }

    pub(super) fn persistent(self) -> Option<Self> {
        if let Node::Persistent(id) = self.node() { Some(self.at(*id)) } else { None }
    }

    /// The items of a list or a tuple.
    pub(super) fn items(self) -> impl DoubleEndedIterator<Item = Self> + ExactSizeIterator {
        let items = if let Node::List(items) = self.node() { &items[..] } else { &[] };
        items.iter().map(move |&id| self.at(id))
    }

    /// The keys and values of a dictionary of any class, in order.
    pub(super) fn entries(self) -> impl Iterator<Item = (Self, Self)> {
        let items =
            if let Node::Dict(items) | Node::Call { items, .. } = self.node() { &items[..] } else { &[] };
        items.as_chunks().0.iter().map(move |&[key, value]| (self.at(key), self.at(value)))
    }

    /// Those entries whose keys are text.
    pub(super) fn named(self) -> impl Iterator<Item = (&'a str, Self)> {
        self.entries().filter_map(|(key, value)| Some((key.text()?, value)))
    }

    /// A dictionary's value or an instance's attribute, unless it is `None`.
    pub(super) fn get(self, name: &str) -> Option<Self> {
        let state = if let Node::Call { state, .. } = self.node() { *state } else { None };
        let mut all = self.named().chain(state.into_iter().flat_map(|state| self.at(state).named()));
        Some(all.find(|entry| entry.0 == name)?.1).filter(|value| !matches!(value.node(), Node::None))
    }

    /// This object as JSON, with null for what JSON lacks. `None` if it is too large or too deep for a config.
    pub(super) fn to_json(self) -> Option<Value> {
        self.expand(MOST_JSON_DEPTH, &mut { MOST_JSON_SIZE })
    }

    fn expand(self, depth: usize, room: &mut usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        *room = room.checked_sub(1 + self.text().map_or(0, str::len))?;
        Some(match self.node() {
            Node::Bool(value) => (*value).into(),
            Node::Int(value) => (*value).into(),
            Node::Float(value) => (*value).into(),
            Node::Text(text) => text.as_str().into(),
            Node::List(_) => self.items().map(|item| item.expand(depth, room)).collect::<Option<Value>>()?,
            Node::Call { items, .. } if items.is_empty() => {
                self.unwrapped().expand(depth, room).unwrap_or_default()
            }
            Node::Dict(_) | Node::Call { .. } => {
                let entry = |(key, value): (Self, Self)| {
                    key.expand(depth, room)?;
                    Some((key.text().unwrap_or_default(), value.expand(depth, room)?))
                };
                self.entries().map(entry).collect::<Option<Value>>()?
            }
            _ => Value::Null,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn json_of(bytes: &[u8]) -> Option<Value> {
        Pickle::parse(bytes).unwrap().root().to_json()
    }

    /// `pickle.dumps({"b": [-2, 70000, -2**40, 2**70, 0.5], "a": ("é", None, True, b"x")}, protocol=4)`
    #[test]
    fn values_keep_their_order_and_sign() {
        let bytes = b"\x80\x04\x95F\0\0\0\0\0\0\0}\x94(\x8c\x01b\x94]\x94(J\xfe\xff\xff\xffJp\x11\x01\0\
            \x8a\x06\0\0\0\0\0\xff\x8a\t\0\0\0\0\0\0\0\0@G?\xe0\0\0\0\0\0\0e\x8c\x01a\x94\
            (\x8c\x02\xc3\xa9\x94N\x88C\x01x\x94t\x94u.";
        let want = json!({"b": [-2, 70000, -(1i64 << 40), null, 0.5], "a": ["é", null, true, null]});
        assert_eq!(json_of(bytes).unwrap().to_string(), want.to_string());
        assert!((0..bytes.len()).all(|len| Pickle::parse(&bytes[..len]).is_err()));
    }

    #[test]
    fn a_call_is_only_recorded() {
        let pickle = Pickle::parse(b"cbuiltins\nprint\nX\x02\0\0\0hi\x85R.").unwrap();
        let (callee, _) = pickle.root().call().unwrap();
        assert_eq!((callee, pickle.root().unwrapped().text()), ("builtins.print", Some("hi")));
    }

    #[test]
    fn shared_objects_and_cycles_are_not_expanded_without_bound() {
        let doubled = [&b"N"[..], &b"q\0h\0\x86".repeat(30), b"."].concat();
        assert_eq!([json_of(&doubled), json_of(b"]q\0h\0a.")], [None, None]);
        assert!(Pickle::parse(&vec![b'('; MOST_INSTRUCTIONS]).unwrap_err().contains("more objects"));
    }
}
