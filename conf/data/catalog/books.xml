<?xml version="1.0" encoding="UTF-8"?>
<catalog xmlns="urn:example:books">
  <book id="1"><title>Anvils &amp; Hammers</title><price currency="EUR">12.50</price><tag>tools</tag></book>
  <book id="2"><title>Buckets</title><price currency="USD">7.00</price><tag>home</tag><tag>garden</tag></book>
  <book id="3"><title>Crowbars</title></book>
</catalog>
