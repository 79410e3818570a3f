//! Doubly linked lists of small numbers, from which any member is removed in constant time.

#[derive(Clone, Copy)]
struct Links {
    previous: u32,
    next: u32,
}

/// A fixed number of lists. A member is in at most one of them.
pub(crate) struct Lists {
    /// The head of each list, and then each member. A list is a ring through its head.
    nodes: Vec<Links>,
    heads: u32,
}

impl Lists {
    /// `count` empty lists.
    pub fn new(count: usize) -> Self {
        let heads = count as u32;
        Self { nodes: (0..heads).map(|head| Links { previous: head, next: head }).collect(), heads }
    }

    /// Makes room for one more member. They are numbered from zero.
    pub fn add_member(&mut self) {
        self.nodes.push(Links { previous: 0, next: 0 });
    }

    pub fn first(&self, list: usize) -> Option<u32> {
        self.nodes[list].next.checked_sub(self.heads)
    }

    #[inline]
    pub fn last(&self, list: usize) -> Option<u32> {
        self.nodes[list].previous.checked_sub(self.heads)
    }

    /// Appends a member that is in no list.
    #[inline]
    pub fn push(&mut self, list: usize, member: u32) {
        let node = self.heads + member;
        let previous = std::mem::replace(&mut self.nodes[list].previous, node);
        self.nodes[previous as usize].next = node;
        self.nodes[node as usize] = Links { previous, next: list as u32 };
    }

    /// Takes a member out of the list that it is in.
    #[inline]
    pub fn remove(&mut self, member: u32) {
        let Links { previous, next } = self.nodes[(self.heads + member) as usize];
        self.nodes[previous as usize].next = next;
        self.nodes[next as usize].previous = previous;
    }
}
