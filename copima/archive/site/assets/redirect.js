// Unlike a refresh in a meta element, this keeps the fragment, which can name a comment.
location.replace(document.querySelector("a").href + location.hash);
