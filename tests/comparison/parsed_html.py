from html.parser import HTMLParser


class ParsedHtml(HTMLParser):
    """The start tags and the stripped text nodes of an HTML document."""

    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.texts = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    def find_elements(self, tag_name):
        """Return the attributes of each element named ``tag_name``."""
        return [attributes for tag, attributes in self.tags if tag == tag_name]
