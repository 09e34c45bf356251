//! Cutting a list of parameters into collectives of a bounded size.

/// Runs of consecutive `items`, each with at most `limit` elements in all, or with one item that alone has more.
pub(crate) fn buckets<T>(
    items: impl IntoIterator<Item = T>,
    limit: usize,
    len: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let (mut all, mut elements) = (Vec::<Vec<T>>::new(), 0usize);
    for item in items {
        let len = len(&item);
        elements = elements.saturating_add(len);
        match all.last_mut() {
            Some(bucket) if elements <= limit => bucket.push(item),
            _ => {
                all.push(vec![item]);
                elements = len;
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_as_full_as_its_limit_allows() {
        let cut = |limit| buckets([2, 3, 1, 9, 0, 5], limit, |&len| len);
        assert_eq!(cut(5), [&[2, 3][..], &[1], &[9], &[0, 5]]);
        assert_eq!(cut(0).len(), 6);
        assert_eq!(cut(usize::MAX), [[2, 3, 1, 9, 0, 5]]);
        assert!(buckets([0usize; 0], 5, |&len| len).is_empty());
    }
}
