// Google's own stand-in for Pub/Sub, on the address that is given.
package main

import (
	"os"

	"cloud.google.com/go/pubsub/v2/pstest"
)

func main() {
	pstest.NewServerWithAddress(os.Args[1])
	select {}
}
